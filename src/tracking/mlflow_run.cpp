#include "tracking/mlflow_run.hpp"

#include <charconv>
#include <cmath>

#include "base/text.hpp"
#include "tracking/log_file.hpp"
#include "tracking/values.hpp"

namespace accel::detail {
namespace {

using nlohmann::json;

// The tag by which a job finds its run, even after a user has renamed that.
constexpr const char* run_mark_tag = "accel_run";

// Protobuf's JSON may quote a number, or leave out a 0. SQL stores keep infinity as the largest
// double.
double stored_number(const json& point, const char* field) {
  const json value = point.value(field, json(0));
  const double number =
      value.is_string() ? std::stod(value.get<std::string>()) : value.get<double>();
  return std::clamp(number, std::numeric_limits<double>::lowest(),
                    std::numeric_limits<double>::max());
}

int64_t stored_step(const json& point) {
  const json step = point.value("step", json(0));
  return step.is_string() ? std::stoll(step.get<std::string>()) : step.get<int64_t>();
}

std::string bytes_from_hex(const std::string& hex) {
  std::string bytes(hex.size() / 2, '\0');
  for (size_t index = 0; index < bytes.size(); ++index) {
    uint8_t byte = 0;
    std::from_chars(&hex[2 * index], &hex[(2 * index) + 2], byte, 16);
    bytes[index] = static_cast<char>(byte);
  }
  return bytes;
}

std::deque<json> as_key_value_items(const json& object) {
  std::deque<json> items;
  for (const auto& item : object.items())
    items.push_back({{"key", item.key()}, {"value", item.value()}});
  return items;
}

}  // namespace

MlflowRun::MlflowRun(MlflowApi& api, const json& header, Path rejects_folder)
    : api_(&api), rejects_folder_(std::move(rejects_folder)) {
  tags_.queued = as_key_value_items(header.at("tags"));
  params_.queued = as_key_value_items(header.at("params"));
  const json run = find_or_make(header);
  const json& info = run.at("info");
  id_ = info.at("run_id");
  if (info.value("lifecycle_stage", "") == "deleted")
    throw Refused(fmt::format("the run {} is deleted. Restore it.", printable(id_)));
  artifact_uri_ = info.value("artifact_uri", "");
  is_running_ = info.value("status", "") == "RUNNING";
  const json data = run.value("data", json::object());
  for (const json& param : data.value("params", json::array()))
    earlier_params_[param.at("key")] = param.value("value", "");
  for (const json& latest : data.value("metrics", json::array()))
    earlier_metrics_[latest.at("key")].last_step = stored_step(latest);
}

json MlflowRun::get_run(const std::string& id) {
  return api_->get("runs/get?run_id=" + percent_encoded(id)).at("run");
}

json MlflowRun::find_or_make(const json& header) {
  const std::string name = header.at("run");
  // Encoded, it needs no quoting in a filter.
  constexpr size_t longest_tag = 5000;
  const std::string mark = shortened_to(longest_tag, percent_encoded(name), '-');
  const json marking{{"key", run_mark_tag}, {"value", mark}};
  if (const std::string id = header.at("run_id"); !id.empty()) {
    tags_.queued.push_back(marking);
    return get_run(id);
  }

  std::string experiment = header.at("experiment_id");
  if (const std::string title = header.at("experiment"); !title.empty()) {
    const std::string wanted = std::exchange(experiment, api_->experiment_id(title));
    if (!wanted.empty() && wanted != experiment)
      throw Refused("MLFLOW_EXPERIMENT_ID and MLFLOW_EXPERIMENT_NAME name different experiments");
  }
  const json search{{"experiment_ids", json::array({experiment})},
                    {"filter", fmt::format("tags.{} = '{}'", run_mark_tag, mark)},
                    {"max_results", 1}};
  const json found = api_->post("runs/search", search).value("runs", json::array());
  if (!found.empty()) return found[0];
  const json arguments{{"experiment_id", experiment},
                       {"run_name", mlflow_name(name)},
                       {"start_time", header.at("time")},
                       {"tags", json::array({marking})}};
  return api_->post("runs/create", arguments).at("run");
}

void MlflowRun::reopen() {
  if (!is_running_) api_->post("runs/update", {{"run_id", id_}, {"status", "RUNNING"}});
  is_running_ = true;
}

void MlflowRun::queue(const json& entry) try {
  if (entry.contains("metrics")) {
    for (const auto& metric : entry["metrics"].items()) {
      metrics_.queued.push_back({{"key", metric.key()},
                                 {"value", metric.value()},
                                 {"timestamp", entry.at("time").get<int64_t>()},
                                 {"step", entry.at("step").get<int64_t>()}});
    }
  } else if (entry.contains("status")) {
    ending_ = {{"run_id", id_}, {"status", entry["status"]}, {"end_time", entry.at("time")}};
  } else if (const std::string path = entry.at("file"); stays_inside(path)) {
    files_.emplace_back(path, bytes_from_hex(entry.at("hex")));
  }
} catch (const json::exception&) {  // NOLINT(*-empty-catch): a kill has cut it short.
}

bool MlflowRun::send_some() {
  for (Items* items : {&tags_, &params_, &metrics_}) {
    if (items->queued.empty()) continue;
    send_batch(*items);
    return true;
  }
  if (!files_.empty()) {
    send_file();
    return true;
  }
  if (ending_.is_null()) return false;
  try {
    api_->post("runs/update", ending_);
  } catch (const Rejected& error) {
    warn(fmt::format("MLflow rejects the run's end: {}", without_label(error.what())));
  }
  ending_ = nullptr;
  return true;
}

std::multimap<int64_t, double> MlflowRun::read_history(const std::string& key, int64_t first_step) {
  const std::string call =
      fmt::format("metrics/get-history?run_id={}&metric_key={}&max_results=25000",
                  percent_encoded(id_), percent_encoded(key));
  std::multimap<int64_t, double> values;
  for (std::string page;;) {
    const json answer =
        api_->get(page.empty() ? call : fmt::format("{}&page_token={}", call, page));
    for (const json& point : answer.value("metrics", json::array())) {
      if (stored_step(point) >= first_step)
        values.emplace(stored_step(point), stored_number(point, "value"));
    }
    page = percent_encoded(answer.value("next_page_token", ""));
    if (page.empty()) return values;
  }
}

MlflowRun::Earlier MlflowRun::earlier_value(const Items& items, const std::string& key,
                                            const json& item) {
  if (&items == &params_) {
    const auto found = earlier_params_.find(key);
    if (found == earlier_params_.end()) return Earlier::None;
    // The server cuts a long value short.
    constexpr size_t longest_value = 6000;
    const auto& value = item["value"].get_ref<const std::string&>();
    const std::string& stored = found->second;
    const bool is_same =
        stored.size() >= longest_value ? value.starts_with(stored) : value == stored;
    return is_same ? Earlier::Same : Earlier::Other;
  }
  const auto found = earlier_metrics_.find(key);
  if (&items != &metrics_ || found == earlier_metrics_.end()) return Earlier::None;
  History& history = found->second;
  const int64_t step = stored_step(item);
  if (step > history.last_step) return Earlier::None;
  if (!history.read_from || step < *history.read_from) {
    history.values = read_history(key, step);
    history.read_from = step;
  }
  const auto [first, last] = history.values.equal_range(step);
  if (first == last) return Earlier::None;
  const double value = stored_number(item, "value");
  const auto is_same = [&](const auto& point) {
    return point.second == value || (std::isnan(point.second) && std::isnan(value));
  };
  return std::any_of(first, last, is_same) ? Earlier::Same : Earlier::Other;
}

json MlflowRun::with_server_key(const Items& items, json item) {
  const std::string name = item["key"];
  const KeyLetters letters = ascii_only_.contains(name) ? KeyLetters::Ascii : KeyLetters::Any;
  for (int attempt = 1;; ++attempt) {
    const std::string key =
        mlflow_key(attempt == 1 ? name : fmt::format("{}.try{}", name, attempt), letters);
    const Earlier earlier = earlier_value(items, key, item);
    if (earlier == Earlier::Other) continue;
    item["key"] = key;
    return earlier == Earlier::Same ? json() : item;
  }
}

// One bad item makes the server reject its whole batch, so halving finds it.
void MlflowRun::send_batch(Items& items) {
  const int64_t count = std::min(items.batch, std::ssize(items.queued));
  json batch = json::array();
  std::string rejects;
  try {
    for (int64_t index = 0; index < count; ++index) {
      const json& item = items.queued[index];
      if (items.rejected.contains(item["key"])) {
        rejects += item.dump() + '\n';
      } else if (json sent = with_server_key(items, item); !sent.is_null()) {
        batch.push_back(std::move(sent));
      }
    }
    if (!batch.empty()) api_->post("runs/log-batch", {{"run_id", id_}, {items.kind, batch}});
  } catch (const Rejected& error) {
    items.batch = count > 1 ? count / 2 : items.largest_batch;
    if (count == 1) reject_first(items, error);
    return;
  }
  if (!rejects.empty()) store_rejected(fmt::format("{}.jsonl", items.kind), rejects);
  items.queued.erase(items.queued.begin(), items.queued.begin() + count);
  if (items.queued.empty()) items.batch = items.largest_batch;
}

void MlflowRun::reject_first(Items& items, const Rejected& error) {
  const std::string name = items.queued.front()["key"];
  const bool has_other_key =
      mlflow_key(name, KeyLetters::Ascii) != mlflow_key(name, KeyLetters::Any);
  if (has_other_key && ascii_only_.insert(name).second) return;
  items.rejected.insert(name);
  warn(fmt::format("MLflow rejects {} {}, so its values go to {}: {}", items.kind, printable(name),
                   shown(rejects_folder_), without_label(error.what())));
}

void MlflowRun::send_file() {
  const std::string& path = files_.front().first;
  const std::string& bytes = files_.front().second;
  const auto give_up = [&](const Error& error) {
    about_files_(fmt::format("MLflow rejects a file. Such files go to {}: {}",
                             shown(rejects_folder_), without_label(error.what())));
    store_rejected(Path("artifacts") / path, bytes);
  };
  try {
    api_->upload(artifact_uri_, path, bytes);
    failed_uploads_ = 0;
  } catch (const Refused& error) {
    give_up(error);
  } catch (const Unavailable& error) {
    // Where only the store of artifacts is broken, files must not hold back the metrics.
    constexpr int most_failures = 3;
    if (failed_uploads_ > 0) get_run(id_);  // Throws if the whole server is down.
    if (++failed_uploads_ <= most_failures) throw;
    give_up(error);
  }
  files_.pop_front();
}

void MlflowRun::store_rejected(const Path& name, std::string_view bytes) try {
  const Path path = rejects_folder_ / name;
  LogFile(name.has_parent_path() ? reserve_file(path) : path).append(bytes);
} catch (const Error& error) {
  about_keeping_(fmt::format("what MLflow rejects is lost: {}", without_label(error.what())));
}

}  // namespace accel::detail
