// The calls of MLflow's REST API that its tracker needs.
#pragma once

#include <nlohmann/json.hpp>

#include "base/environment.hpp"
#include "base/report.hpp"
#include "tracking/http.hpp"

namespace accel::detail {

/// The server understood a request, and will never take it. After any other error, try again.
class Rejected : public Error {
 public:
  using Error::Error;
};

struct MlflowRun {
  std::string id;
  /// Of its folder on the server. Empty if that keeps artifacts where only its own clients reach.
  std::string artifact_target;
};

class MlflowApi {
 public:
  /// Reads MLflow's own variables. Throws unless they name an HTTP server.
  explicit MlflowApi(const Environment& environment);

  /// Finds the run that accel made under this name, or makes it, and its experiment if need be.
  MlflowRun open_run(const std::string& experiment, const std::string& name);
  /// `kind` is "metrics" or "params".
  void log_batch(const MlflowRun& run, const char* kind, const nlohmann::json& items);
  void upload(const MlflowRun& run, const std::string& path, std::string_view bytes);
  void set_status(const MlflowRun& run, std::string_view status);

 private:
  nlohmann::json post(const std::string& call, const nlohmann::json& arguments);
  std::string experiment_id(const std::string& name);

  std::unique_ptr<HttpClient> http_;
};

}  // namespace accel::detail
