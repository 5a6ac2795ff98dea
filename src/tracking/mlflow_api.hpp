// A client of MLflow's REST API, and the rules that the server has for names.
#pragma once

#include <nlohmann/json.hpp>

#include "tracking/http.hpp"

namespace accel::detail {

/// The server will never accept the contents of a request (HTTP 400 or 413).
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

/// A call that fails throws `Rejected`, another `Refused`, or an exception that allows a retry.
class MlflowApi {
 public:
  /// Does not connect yet. Throws in a build without libcurl.
  MlflowApi(const HttpServer& server, const std::function<bool()>& gives_up);

  /// `call` is an endpoint below /api/2.0/mlflow/, such as "runs/create". Both return the answer.
  nlohmann::json get(const std::string& call);
  nlohmann::json post(const std::string& call, const nlohmann::json& arguments);
  /// Creates the experiment if it does not exist.
  std::string experiment_id(const std::string& name);
  void upload(const std::string& artifact_uri, const std::string& path, std::string_view bytes);

 private:
  [[nodiscard]] nlohmann::json answer_in(const HttpReply& reply) const;
  HttpReply raw_get(const std::string& call);

  std::unique_ptr<HttpClient> http_;
  std::vector<std::string> secrets_;
};

/// Escapes a text for a URL. Slashes stay.
std::string percent_encoded(std::string_view text);

/// The server takes letters of any script in a key, but no symbols. Only it can tell them apart.
enum class KeyLetters : std::uint8_t { Any, Ascii };

/// Turns a name into a key for a metric, a parameter or a tag. Different names get different keys.
/// A byte that the server refuses becomes its code, as in "acc_x40_1" for "acc@1".
std::string mlflow_key(std::string_view name, KeyLetters letters);

/// Shortens a text to the 250 characters that the server stores. Different texts stay different.
std::string mlflow_name(std::string text);

}  // namespace accel::detail
