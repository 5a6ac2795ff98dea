// The calls of MLflow's REST API that its tracker needs.
#pragma once

#include <nlohmann/json.hpp>

#include "tracking/http.hpp"

namespace accel::detail {

/// The server understood a request, and will never take what it holds.
class Rejected : public Refused {
 public:
  using Refused::Refused;
};

/// The server gave one of the answers that MLflow's client retries.
class Unavailable : public Error {
 public:
  Unavailable(std::string_view message, int64_t seconds)
      : Error(labelled(message)), retry_after(seconds) {}

  /// The seconds that the server asks for, or 0.
  int64_t retry_after;
};

/// Each call throws `Rejected`, another `Refused`, or an exception after which it may be repeated.
/// Runs are JSON objects as the server gives them, with `info` and `data`.
class MlflowApi {
 public:
  /// It does not connect. Throws in a build without libcurl.
  MlflowApi(const HttpServer& server, const std::function<bool()>& gives_up);

  /// Makes the experiment if need be.
  std::string experiment_id(const std::string& name);
  nlohmann::json get_run(const std::string& run_id);
  /// Null if the experiment has none with this tag. The value must need no quoting.
  nlohmann::json find_run(const std::string& experiment_id, std::string_view tag,
                          std::string_view value);
  nlohmann::json create_run(const nlohmann::json& arguments);
  /// Passes on each point of a metric.
  void read_history(const std::string& run_id, const std::string& key,
                    const std::function<void(const nlohmann::json&)>& take);
  /// `kind` is "metrics", "params" or "tags".
  void log_batch(const std::string& run_id, const char* kind, const nlohmann::json& items);
  void upload(const std::string& artifact_uri, const std::string& path, std::string_view bytes);
  /// `end_time` is in milliseconds since 1970, or null.
  void set_status(const std::string& run_id, std::string_view status,
                  const nlohmann::json& end_time);

 private:
  [[nodiscard]] nlohmann::json answer_in(const HttpReply& reply) const;
  HttpReply get(const std::string& call);
  nlohmann::json post(const std::string& call, const nlohmann::json& arguments);

  std::unique_ptr<HttpClient> http_;
  std::vector<std::string> secrets_;
};

/// For a URL. Keeps slashes.
std::string percent_encoded(std::string_view text);

}  // namespace accel::detail
