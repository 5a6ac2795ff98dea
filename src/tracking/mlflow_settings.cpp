#include "tracking/mlflow_settings.hpp"

#include <charconv>
#include <fstream>

#include "base/text.hpp"
#include "formats/files.hpp"
#include "tracking/values.hpp"

namespace accel::detail {
namespace {

class MlflowVariables {
 public:
  explicit MlflowVariables(const Environment& environment) : environment_(&environment) {}

  [[nodiscard]] std::string text(std::string_view name) const {
    const auto found = environment_->find(name);
    return found == environment_->end() ? std::string() : found->second;
  }

  /// A value that is safe to put in an HTTP header.
  [[nodiscard]] std::string line(std::string_view name) const {
    std::string value(trim(text(name)));
    if (value.find_first_of("\r\n") != std::string::npos) fail("{} holds a line break", name);
    return value;
  }

  [[nodiscard]] bool is_on(std::string_view name) const {
    if (text(name).empty()) return false;
    const auto value = parse_boolean(text(name));
    if (!value) fail("{} must be true or false, not {}", name, printable(text(name)));
    return *value;
  }

  [[nodiscard]] std::optional<int64_t> count(std::string_view name, int64_t least) const {
    constexpr int64_t most = 1'000'000;
    if (text(name).empty()) return std::nullopt;
    const auto value = parse_integer(text(name));
    if (value && *value >= least && *value <= most) return value;
    fail("{} must be a whole number from {} to {}, not {}", name, least, most,
         printable(text(name)));
  }

  /// The path is made absolute, since the program may change its working directory.
  [[nodiscard]] std::string existing_path(std::string_view name) const {
    const std::string path = text(name);
    if (path.empty()) return {};
    if (!is_present(path)) fail("{} names {}, which does not exist", name, shown(path));
    return std::filesystem::absolute(path);
  }

  void add_tags(std::string_view name, std::map<std::string, std::string>& tags) const {
    if (trim(text(name)).empty()) return;
    const auto is_shallow = [&](int depth, auto /*event*/, auto& /*parsed*/) {
      constexpr int deepest = 100;
      if (depth > deepest) fail("{} is nested more than {} levels deep", name, deepest);
      return true;
    };
    const auto given = nlohmann::json::parse(text(name), is_shallow, /*allow_exceptions=*/false);
    if (!given.is_object()) fail(R"({} must be a JSON object, such as {{"team": "vision"}})", name);
    for (const auto& tag : given.items()) tags[tag.key()] = python_text(tag.value());
  }

 private:
  const Environment* environment_;
};

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t place = 0; place < text.size(); ++place) {
    const char* digits = text.data() + place + 1;
    uint8_t byte = 0;
    const bool is_code = text[place] == '%' && place + 2 < text.size() &&
                         std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += is_code ? static_cast<char>(byte) : text[place];
    if (is_code) place += 2;
  }
  return decoded;
}

// The section [mlflow] of ~/.mlflow/credentials.
std::map<std::string, std::string> stored_mlflow_credentials(const std::string& home) {
  std::map<std::string, std::string> values;
  if (home.empty()) return values;
  std::ifstream file(Path(home) / ".mlflow/credentials");
  bool is_inside = false;
  for (std::string line; std::getline(file, line);) {
    if (trim(line).starts_with('[')) is_inside = trim(line) == "[mlflow]";
    const size_t sign = line.find_first_of("=:");
    if (!is_inside || sign == std::string::npos) continue;
    std::string value(trim(line.substr(sign + 1)));
    // Python's configparser reads %% as %.
    for (size_t place = 0; (place = value.find("%%", place)) != std::string::npos; ++place)
      value.erase(place, 1);
    values[upper_case(trim(line.substr(0, sign)))] = value;
  }
  return values;
}

void read_mlflow_credentials(const MlflowVariables& variables, HttpServer& server) {
  if (variables.is_on("MLFLOW_TRACKING_AWS_SIGV4") ||
      !variables.text("MLFLOW_TRACKING_AUTH").empty()) {
    fail(
        "MLFLOW_TRACKING_AWS_SIGV4 and MLFLOW_TRACKING_AUTH need plugins of MLflow's Python "
        "client. Unset them, and give MLFLOW_TRACKING_TOKEN or a user name and password.");
  }
  server.token = variables.line("MLFLOW_TRACKING_TOKEN");
  auto stored = stored_mlflow_credentials(variables.text("HOME"));
  const auto read = [&](const char* name) {
    return variables.text(name).empty() ? stored[name] : variables.text(name);
  };
  server.password = read("MLFLOW_TRACKING_PASSWORD");
  if (!server.password.empty()) server.user = read("MLFLOW_TRACKING_USERNAME");

  // Credentials in the URL win. They are removed from it, so that no message can show them.
  const size_t host = server.url.find("//") + 2;
  const size_t sign = server.url.rfind('@', server.url.find_first_of("/?#", host));
  if (sign == std::string::npos) return;
  const std::string both = server.url.substr(host, sign - host);
  const size_t colon = std::min(both.find(':'), both.size());
  server.user = percent_decoded(both.substr(0, colon));
  server.password = percent_decoded(both.substr(std::min(colon + 1, both.size())));
  server.url.erase(host, sign + 1 - host);
}

void read_mlflow_certificates(const MlflowVariables& variables, HttpServer& server) {
  constexpr const char* own_authority = "MLFLOW_TRACKING_SERVER_CERT_PATH";
  server.client_certificate = variables.existing_path("MLFLOW_TRACKING_CLIENT_CERT_PATH");
  server.verifies_certificate = !variables.is_on("MLFLOW_TRACKING_INSECURE_TLS");
  if (!server.verifies_certificate) {
    if (variables.text(own_authority).empty()) return;
    fail("set only one of MLFLOW_TRACKING_INSECURE_TLS and {}", own_authority);
  }
  for (const char* name : {own_authority, "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}) {
    const std::string path = variables.existing_path(name);
    if (path.empty()) continue;
    (std::filesystem::is_directory(path) ? server.authorities_folder : server.authorities_file) =
        path;
    return;
  }
  // OpenSSL ignores these if they name nothing.
  const auto if_present = [&](const char* name) {
    std::error_code ignored;
    return exists(Path(variables.text(name)), ignored) ? variables.existing_path(name) : "";
  };
  server.authorities_file = if_present("SSL_CERT_FILE");
  server.authorities_folder = if_present("SSL_CERT_DIR");
}

HttpServer mlflow_server_in(const MlflowVariables& variables) {
  HttpServer server{.url = variables.line("MLFLOW_TRACKING_URI")};
  // The value may hold a password, so it is not shown.
  if (!server.url.starts_with("http://") && !server.url.starts_with("https://")) {
    fail(
        "log_with has mlflow, so MLFLOW_TRACKING_URI must be the http:// or https:// address of a "
        "server, such as `mlflow server` starts");
  }
  read_mlflow_credentials(variables, server);
  while (server.url.ends_with('/')) server.url.pop_back();
  if (server.url.starts_with("https")) read_mlflow_certificates(variables, server);
  if (const std::string workspace = variables.line("MLFLOW_WORKSPACE"); !workspace.empty())
    server.headers.push_back("X-MLFLOW-WORKSPACE: " + workspace);
  server.timeout_seconds =
      variables.count("MLFLOW_HTTP_REQUEST_TIMEOUT", 1).value_or(server.timeout_seconds);
  return server;
}

}  // namespace

MlflowSettings read_mlflow_settings(const Environment& environment) {
  const MlflowVariables variables(environment);
  MlflowSettings settings{.server = mlflow_server_in(variables),
                          .experiment_name = as_utf8(variables.text("MLFLOW_EXPERIMENT_NAME")),
                          .experiment_id = as_utf8(variables.line("MLFLOW_EXPERIMENT_ID")),
                          .run_id = as_utf8(variables.line("MLFLOW_RUN_ID")),
                          .max_retries = variables.count("MLFLOW_HTTP_REQUEST_MAX_RETRIES", 0)};
  settings.backoff_factor =
      variables.count("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", 0).value_or(settings.backoff_factor);
  variables.add_tags("MLFLOW_RUN_CONTEXT", settings.tags);
  variables.add_tags("MLFLOW_TAGS", settings.tags);
  return settings;
}

}  // namespace accel::detail
