#include "tracking/mlflow_api.hpp"

#include <chrono>

#include "base/text.hpp"

namespace accel::detail {
namespace {

using nlohmann::json;

const char* const api_root = "/api/2.0/mlflow/";

// Keeps slashes.
std::string percent_encoded(std::string_view text) {
  std::string encoded;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool is_plain = (byte < 0x80 && std::isalnum(byte) != 0) ||
                          std::string_view("-_./").find(letter) != std::string_view::npos;
    encoded += is_plain ? std::string(1, letter) : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

int64_t milliseconds_now() {
  using namespace std::chrono;
  return duration_cast<milliseconds>(system_clock::now().time_since_epoch()).count();
}

json answer_in(const HttpReply& reply) {
  const json answer = json::parse(reply.body, nullptr, /*allow_exceptions=*/false);
  if (reply.status == 200 && answer.is_object()) return answer;
  const bool explains = answer.is_object() && answer.contains("message");
  const std::string message = fmt::format(
      "the server answered {}: {}", reply.status,
      printable(explains && answer["message"].is_string() ? answer["message"].get<std::string>()
                                                          : reply.body));
  if (reply.status == 400 || reply.status == 413) throw Rejected(labelled(message));
  throw_error(message);
}

HttpServer server_in(const Environment& environment) {
  const auto read = [&](const std::string& name) {
    const auto found = environment.find("MLFLOW_TRACKING_" + name);
    return found == environment.end() ? std::string() : found->second;
  };
  HttpServer server{.url = std::string(trim(read("URI"))),
                    .token = std::string(trim(read("TOKEN"))),
                    .user = read("USERNAME"),
                    .password = read("PASSWORD")};
  // The value may hold a password, so it is not shown.
  if (!server.url.starts_with("http://") && !server.url.starts_with("https://")) {
    fail(
        "log_with has mlflow, so MLFLOW_TRACKING_URI must be the http:// or https:// address of a "
        "server, such as `mlflow server` starts");
  }
  if (server.token.find_first_of("\r\n") != std::string::npos)
    fail("MLFLOW_TRACKING_TOKEN holds a line break");
  while (server.url.ends_with('/')) server.url.pop_back();
  return server;
}

}  // namespace

MlflowApi::MlflowApi(const Environment& environment)
    : http_(make_http_client(server_in(environment))) {}

json MlflowApi::post(const std::string& call, const json& arguments) {
  return answer_in(http_->request("POST", api_root + call, arguments.dump(), "application/json"));
}

std::string MlflowApi::experiment_id(const std::string& name) {
  const HttpReply found = http_->request(
      "GET",
      fmt::format("{}experiments/get-by-name?experiment_name={}", api_root, percent_encoded(name)),
      "", "application/json");
  if (found.status == 404) return post("experiments/create", {{"name", name}}).at("experiment_id");
  return answer_in(found).at("experiment").at("experiment_id");
}

MlflowRun MlflowApi::open_run(const std::string& experiment, const std::string& name) {
  const std::string parent = experiment_id(experiment);
  // Encoded, it needs no quoting in a filter, and it survives a renaming of the run.
  const std::string mark = percent_encoded(name);
  const json found = post("runs/search", {{"experiment_ids", json::array({parent})},
                                          {"filter", fmt::format("tags.accel_run = '{}'", mark)},
                                          {"max_results", 1}})
                         .value("runs", json::array());
  const json arguments{{"experiment_id", parent},
                       {"run_name", name},
                       {"start_time", milliseconds_now()},
                       {"tags", json::array({{{"key", "accel_run"}, {"value", mark}}})}};
  const json info =
      (found.empty() ? post("runs/create", arguments).at("run") : found[0]).at("info");

  MlflowRun run{.id = info.at("run_id"), .artifact_target = {}};
  constexpr std::string_view served = "mlflow-artifacts:";
  if (const std::string uri = info.value("artifact_uri", ""); uri.starts_with(served)) {
    const bool has_host = uri.compare(served.size(), 2, "//") == 0;
    const size_t path = std::min(uri.find('/', served.size() + (has_host ? 2 : 0)), uri.size());
    run.artifact_target = "/api/2.0/mlflow-artifacts/artifacts" + uri.substr(path);
  }
  if (!found.empty()) set_status(run, "RUNNING");
  return run;
}

void MlflowApi::log_batch(const MlflowRun& run, const char* kind, const json& items) {
  post("runs/log-batch", {{"run_id", run.id}, {kind, items}});
}

void MlflowApi::upload(const MlflowRun& run, const std::string& path, std::string_view bytes) {
  if (run.artifact_target.empty()) {
    throw Rejected(labelled("the server takes no files. Start it with --serve-artifacts."));
  }
  const HttpReply reply = http_->request("PUT", run.artifact_target + '/' + percent_encoded(path),
                                         bytes, "application/octet-stream");
  if (reply.status != 200) answer_in(reply);
}

void MlflowApi::set_status(const MlflowRun& run, std::string_view status) {
  json arguments{{"run_id", run.id}, {"status", status}};
  if (status != "RUNNING") arguments["end_time"] = milliseconds_now();
  post("runs/update", arguments);
}

}  // namespace accel::detail
