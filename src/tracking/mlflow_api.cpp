#include "tracking/mlflow_api.hpp"

#include <algorithm>
#include <locale>

#include "base/text.hpp"
#include "tracking/values.hpp"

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

// The server also uses a key as a path, and refuses one that is not in its normal form.
bool spoils_key_as_path(std::string_view name, size_t place) {
  const bool begins_part = place == 0 || name[place - 1] == '/';
  if (name[place] == '/') return begins_part || place + 1 == name.size();
  if (!begins_part) return false;
  const std::string_view part = name.substr(place, name.find('/', place) - place);
  return part == "." || part == ".." || (place == 0 && part.starts_with(".."));
}

bool looks_like_key_code(std::string_view rest) {
  return rest.size() >= 4 && rest.starts_with("_x") &&
         rest.find_first_not_of("0123456789ABCDEF", 2) >= 4;
}

// Unlike std::isalnum(), it ignores the locale.
bool is_alphanumeric_or(std::string_view others, char letter) {
  return std::isalnum(letter, std::locale::classic()) ||
         others.find(letter) != std::string_view::npos;
}

}  // namespace

std::string mlflow_key(std::string_view name, KeyLetters letters) {
  std::string key;
  for (size_t place = 0; place < name.size(); ++place) {
    const auto byte = static_cast<unsigned char>(name[place]);
    const bool is_allowed =
        byte >= 0x80 ? letters == KeyLetters::Any : is_alphanumeric_or("_-. :/", name[place]);
    const bool is_plain =
        is_allowed && !spoils_key_as_path(name, place) && !looks_like_key_code(name.substr(place));
    key += is_plain ? std::string(1, name[place]) : fmt::format("_x{:02X}_", byte);
  }
  return mlflow_name(std::move(key));
}

std::string mlflow_name(std::string text) {
  constexpr int64_t longest = 250;
  const auto begins_character = [](unsigned char byte) { return (byte & 0xc0U) != 0x80; };
  if (std::ranges::count_if(text, begins_character) <= longest) return text;
  return shortened_to(longest, std::move(text), '-');
}

std::string percent_encoded(std::string_view text) {
  std::string encoded;
  for (const char letter : text) {
    encoded += is_alphanumeric_or("-_./", letter)
                   ? std::string(1, letter)
                   : fmt::format("%{:02X}", static_cast<uint8_t>(letter));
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

HttpReply MlflowApi::raw_get(const std::string& call) {
  return http_->request("GET", api_root + call, "", "application/json");
}

json MlflowApi::get(const std::string& call) { return answer_in(raw_get(call)); }

json MlflowApi::post(const std::string& call, const json& arguments) {
  return answer_in(http_->request("POST", api_root + call, arguments.dump(), "application/json"));
}

std::string MlflowApi::experiment_id(const std::string& name) {
  const std::string call = "experiments/get-by-name?experiment_name=" + percent_encoded(name);
  HttpReply found = raw_get(call);
  if (found.status == 404) {
    try {
      return post("experiments/create", {{"name", name}}).at("experiment_id");
    } catch (const Rejected&) {
      found = raw_get(call);  // Another job may just have made it.
      if (found.status == 404) throw;
    }
  }
  return answer_in(found).at("experiment").at("experiment_id");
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

}  // namespace accel::detail
