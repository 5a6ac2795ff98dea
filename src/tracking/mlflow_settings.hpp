// The MLFLOW_ environment variables, as MLflow's client and Accelerate's tracker read them.
#pragma once

#include <map>
#include <optional>

#include "base/environment.hpp"
#include "tracking/http.hpp"

namespace accel::detail {

struct MlflowSettings {
  HttpServer server;
  /// A field is empty if its variable is not set.
  std::string experiment_name{};
  std::string experiment_id{};
  std::string run_id{};
  std::map<std::string, std::string> tags{};
  std::optional<int64_t> max_retries{};
  int64_t backoff_factor = 2;
};

/// Throws if a variable is malformed or asks for what accel cannot do. No message shows a secret.
MlflowSettings read_mlflow_settings(const Environment& environment);

}  // namespace accel::detail
