#include "base/report.hpp"
#include "tracking/http.hpp"

namespace accel::detail {

std::unique_ptr<HttpClient> make_http_client(const HttpServer& /*server*/,
                                             const std::function<bool()>& /*gives_up*/) {
  fail("this accel was built without libcurl, so it cannot reach MLflow. Install it, and rebuild.");
}

}  // namespace accel::detail
