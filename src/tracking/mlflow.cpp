#include <cmath>
#include <deque>
#include <set>

#include "base/text.hpp"
#include "tracking/built_in.hpp"
#include "tracking/mlflow_api.hpp"
#include "tracking/values.hpp"

namespace accel::detail {
namespace {

// The server refuses other punctuation in a name.
std::string mlflow_key(std::string name) {
  for (char& letter : name) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool is_allowed = byte >= 0x80 || std::isalnum(byte) != 0 ||
                            std::string_view("_-. :/").find(letter) != std::string_view::npos;
    if (!is_allowed) letter = '_';
  }
  return name;
}

// Keeps what it is given until the server has taken or rejected it.
class MlflowTracker final : public Tracker {
 public:
  explicit MlflowTracker(const Environment& environment) : api_(environment) {}

  void start(const TrackerRun& run) override {
    if (run.run_name != name_ || run.project_name != experiment_) {
      if (!metrics_.empty() || !files_.empty()) warn("MLflow never got all of the run " + name_);
      metrics_.clear();
      files_.clear();
      file_bytes_ = 0;
    }
    experiment_ = run.project_name;
    name_ = run.run_name;
    run_.reset();
    parameters_.clear();
    for (const auto& [name, value] : run.config) {
      const auto* text = value.get_if<std::string>();
      const auto number =
          text != nullptr ? nlohmann::json(*text) : as_json(*value.get_if<double>());
      parameters_.push_back(
          {{"key", mlflow_key(name)},
           {"value", number.is_string() ? number : nlohmann::json(number.dump())}});
    }
  }

  void log(const LogRecord& record) override {
    constexpr size_t most_metrics = 500'000;
    constexpr size_t most_file_bytes = size_t{256} << 20;
    if (metrics_.size() > most_metrics || file_bytes_ > most_file_bytes) {
      fail("too much is waiting for the server, so new values are dropped");
    }
    const auto add_metric = [&](const std::string& name, double number) {
      metrics_.push_back({{"key", mlflow_key(name)},
                          {"value", as_json(number)},
                          {"timestamp", std::llround(record.time * 1000)},
                          {"step", record.step}});
    };
    const auto add_file = [&](const std::string& name, const char* extension, std::string bytes) {
      file_bytes_ += bytes.size();
      files_.emplace_back(fmt::format("{}/{}.{}", as_file_name(name), record.step, extension),
                          std::move(bytes));
    };
    for (const auto& [name, value] : record.values) {
      if (const auto* number = value.get_if<double>()) add_metric(name, *number);
      if (const auto* text = value.get_if<std::string>()) add_file(name, "txt", *text);
      if (const auto* image = value.get_if<Image>()) add_file(name, "png", as_png(*image));
      if (const auto* histogram = value.get_if<Histogram>()) {
        const Bins bins(*histogram);
        if (bins.count == 0) continue;
        add_metric(name + "/min", bins.min);
        add_metric(name + "/mean", bins.sum / bins.count);
        add_metric(name + "/max", bins.max);
      }
    }
  }

  void flush() override {
    if (!run_) run_ = api_.open_run(experiment_, name_);
    const MlflowRun& run = *run_;
    send(run, "params", parameters_, 100);
    send(run, "metrics", metrics_, 1000);
    for (; !files_.empty(); files_.pop_front()) {
      const auto& [path, bytes] = files_.front();
      try {
        api_.upload(run, path, bytes);
      } catch (const Rejected& error) {
        give_up_on(path.substr(0, path.find('/')), error);
      }
      file_bytes_ -= bytes.size();
    }
  }

  void finish(RunStatus status) override {
    if (run_) api_.set_status(*run_, status == RunStatus::Finished ? "FINISHED" : "FAILED");
  }

 private:
  // One bad item makes the server reject its whole batch, so halving finds it.
  void send(const MlflowRun& run, const char* kind, std::deque<nlohmann::json>& items,
            int64_t largest_batch) {
    const auto is_rejected = [&](const nlohmann::json& item) {
      return rejected_.contains(fmt::format("{} {}", kind, item["key"].get<std::string>()));
    };
    std::erase_if(items, is_rejected);
    for (int64_t most = largest_batch; !items.empty();) {
      const int64_t count = std::min(most, std::ssize(items));
      try {
        api_.log_batch(run, kind, nlohmann::json::array_t(items.begin(), items.begin() + count));
        items.erase(items.begin(), items.begin() + count);
      } catch (const Rejected& error) {
        most = count > 1 ? count / 2 : largest_batch;
        if (count > 1) continue;
        give_up_on(fmt::format("{} {}", kind, items[0]["key"].get<std::string>()), error);
        std::erase_if(items, is_rejected);
      }
    }
  }

  void give_up_on(const std::string& what, const Rejected& error) {
    if (!rejected_.insert(what).second) return;
    warn(fmt::format("MLflow rejects {}: {}", printable(what), without_label(error.what())));
  }

  MlflowApi api_;
  std::string experiment_;
  std::string name_;
  std::optional<MlflowRun> run_;
  std::deque<nlohmann::json> parameters_;
  std::deque<nlohmann::json> metrics_;
  std::deque<std::pair<std::string, std::string>> files_;
  size_t file_bytes_ = 0;
  std::set<std::string> rejected_;
};

}  // namespace

std::shared_ptr<Tracker> make_mlflow_tracker(const Environment& environment) {
  return std::make_shared<MlflowTracker>(environment);
}

}  // namespace accel::detail
