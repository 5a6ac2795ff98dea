#include "tracking/mlflow_api.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace accel::detail {
namespace {

using nlohmann::json;

const char* const api_root = "/api/2.0/mlflow/";

std::string advice_for_status(long status) {
  if (status == 401 || status == 403)
    return ". Check MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and its password.";
  if (status / 100 == 3)
    return ". Redirects are not followed, so give MLFLOW_TRACKING_URI the final address.";
  return "";
}

}  // namespace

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

MlflowApi::MlflowApi(const HttpServer& server, const std::function<bool()>& gives_up)
    : http_(make_http_client(server, gives_up)),
      secrets_{server.token, server.password.empty() ? server.user : server.password} {
  std::erase(secrets_, "");
}

json MlflowApi::answer_in(const HttpReply& reply) const {
  if (reply.status == 200 && trim(reply.body).empty()) return json::object();
  json answer = json::parse(reply.body, nullptr, /*allow_exceptions=*/false);
  if (reply.status == 200 && answer.is_object()) return answer;
  if (reply.status == 200) throw Refused("the answer is not JSON, so this may be a login page");

  // A gateway's error may quote the request with its credentials, in any encoding. So only MLflow's
  // own messages are shown, and none about authorisation.
  std::string reason;
  if (answer.is_object() && answer["error_code"].is_string() && answer["message"].is_string())
    reason = answer["message"];
  const auto mentions = [&](const std::string& text) {
    return reason.find(text) != std::string::npos;
  };
  if (reply.status == 401 || std::ranges::any_of(secrets_, mentions) || mentions("Basic "))
    reason.clear();
  const std::string message =
      fmt::format("the server answered {}{}{}{}", reply.status, reason.empty() ? "" : ": ",
                  printable(reason), advice_for_status(reply.status));

  constexpr std::array<long, 6> transient{408, 429, 500, 502, 503, 504};
  if (std::ranges::count(transient, reply.status) > 0)
    throw Unavailable(message, reply.retry_after);
  if (reply.status == 400 || reply.status == 413) throw Rejected(message);
  throw Refused(message);
}

HttpReply MlflowApi::get(const std::string& call) {
  return http_->request("GET", api_root + call, "", "application/json");
}

json MlflowApi::post(const std::string& call, const json& arguments) {
  return answer_in(http_->request("POST", api_root + call, arguments.dump(), "application/json"));
}

std::string MlflowApi::experiment_id(const std::string& name) {
  const std::string call = "experiments/get-by-name?experiment_name=" + percent_encoded(name);
  HttpReply found = get(call);
  if (found.status == 404) {
    try {
      return post("experiments/create", {{"name", name}}).at("experiment_id");
    } catch (const Rejected&) {
      found = get(call);  // Another job may just have made it.
      if (found.status == 404) throw;
    }
  }
  return answer_in(found).at("experiment").at("experiment_id");
}

json MlflowApi::get_run(const std::string& run_id) {
  return answer_in(get("runs/get?run_id=" + percent_encoded(run_id))).at("run");
}

json MlflowApi::find_run(const std::string& experiment_id, std::string_view tag,
                         std::string_view value) {
  const json found = post("runs/search", {{"experiment_ids", json::array({experiment_id})},
                                          {"filter", fmt::format("tags.{} = '{}'", tag, value)},
                                          {"max_results", 1}})
                         .value("runs", json::array());
  return found.empty() ? json() : found[0];
}

json MlflowApi::create_run(const json& arguments) {
  return post("runs/create", arguments).at("run");
}

void MlflowApi::read_history(const std::string& run_id, const std::string& key,
                             const std::function<void(const json&)>& take) {
  const std::string call =
      fmt::format("metrics/get-history?run_id={}&metric_key={}&max_results=25000",
                  percent_encoded(run_id), percent_encoded(key));
  for (std::string page;;) {
    const json answer =
        answer_in(get(page.empty() ? call : fmt::format("{}&page_token={}", call, page)));
    for (const json& point : answer.value("metrics", json::array())) take(point);
    page = percent_encoded(answer.value("next_page_token", ""));
    if (page.empty()) return;
  }
}

void MlflowApi::log_batch(const std::string& run_id, const char* kind, const json& items) {
  post("runs/log-batch", {{"run_id", run_id}, {kind, items}});
}

void MlflowApi::upload(const std::string& artifact_uri, const std::string& path,
                       std::string_view bytes) {
  constexpr std::string_view served = "mlflow-artifacts:";
  if (!artifact_uri.starts_with(served))
    throw Rejected("the server takes no files, since it runs without --serve-artifacts");
  const bool has_host = artifact_uri.compare(served.size(), 2, "//") == 0;
  const size_t folder =
      std::min(artifact_uri.find('/', served.size() + (has_host ? 2 : 0)), artifact_uri.size());
  const std::string target = fmt::format("/api/2.0/mlflow-artifacts/artifacts{}/{}",
                                         artifact_uri.substr(folder), percent_encoded(path));
  const HttpReply reply = http_->request("PUT", target, bytes, "application/octet-stream");
  if (reply.status / 100 != 2) static_cast<void>(answer_in(reply));
}

void MlflowApi::set_status(const std::string& run_id, std::string_view status,
                           const json& end_time) {
  json arguments{{"run_id", run_id}, {"status", status}};
  if (!end_time.is_null()) arguments["end_time"] = end_time;
  post("runs/update", arguments);
}

}  // namespace accel::detail
