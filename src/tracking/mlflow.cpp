// The MLflow tracker. It writes to an `MlflowOutbox` on disk, which its `MlflowSender` uploads.
#include <fmt/ranges.h>

#include <cmath>

#include "tracking/built_in.hpp"
#include "tracking/mlflow_sender.hpp"
#include "tracking/values.hpp"

namespace accel::detail {
namespace {

int64_t whole_milliseconds(double seconds) { return std::llround(seconds * 1000); }

std::string bytes_as_hex(std::string_view bytes) {
  const std::span numbers(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
  return fmt::format("{:02x}", fmt::join(numbers, ""));
}

// As in MLflow's client, MLFLOW_RUN_ID is for a process's first run, so a sweep's others are new.
std::string run_id_for(const std::string& run_id, const std::string& run_name) {
  struct Claims {
    std::mutex mutex;
    std::map<std::string, std::string> names;
  };
  static auto* const claims = new Claims;  // Never destroyed, since a run may end inside exit().
  const std::scoped_lock lock(claims->mutex);
  return claims->names.try_emplace(run_id, run_name).first->second == run_name ? run_id : "";
}

class MlflowTracker final : public BuiltInTracker {
 public:
  explicit MlflowTracker(Path logging_dir) : logging_dir_(std::move(logging_dir)) {}

  void start(const TrackerRun& run) override {
    run_ = run;
    open_outbox();
  }

  void log(const LogRecord& record) override {
    nlohmann::json metrics = nlohmann::json::object();
    const auto add_file = [&](const std::string& name, const char* extension,
                              std::string_view bytes) {
      const Path path = fmt::format("{}/{}.{}", as_file_name(name), record.step, extension);
      outbox_->add({{"file", numbered(path, files_.count(name, record.step)).string()},
                    {"hex", bytes_as_hex(bytes)}});
    };
    for (const auto& [name, value] : record.values) {
      if (const auto* number = value.get_if<double>()) metrics[name] = as_json(*number);
      if (const auto* text = value.get_if<std::string>()) add_file(name, "txt", *text);
      if (const auto* image = value.get_if<Image>()) add_file(name, "png", as_png(*image));
      if (const auto* histogram = value.get_if<Histogram>()) {
        const Bins bins(*histogram);
        if (bins.count == 0) continue;
        metrics[name + "/min"] = as_json(bins.min);
        metrics[name + "/mean"] = as_json(bins.sum / bins.count);
        metrics[name + "/max"] = as_json(bins.max);
      }
    }
    if (metrics.empty()) return;
    outbox_->add({{"metrics", std::move(metrics)},
                  {"step", record.step},
                  {"time", whole_milliseconds(record.time)}});
  }

  void flush() override {
    if (outbox_) outbox_->save();
  }

  void finish(RunStatus status) override {
    if (!outbox_) open_outbox();
    outbox_->add({{"status", status == RunStatus::Finished ? "FINISHED" : "FAILED"},
                  {"time", whole_milliseconds(seconds_since_1970())}});
    close_outbox();
  }

  void drain(RunStatus status) override { sender_.drain(status); }

 private:
  void open_outbox() {
    if (outbox_) close_outbox();
    const MlflowSettings& settings = sender_.settings();
    const bool names_experiment =
        !settings.experiment_name.empty() || !settings.experiment_id.empty();
    nlohmann::json params = nlohmann::json::object();
    for (const auto& [name, value] : run_.config)
      params[name] = python_text(hyperparameter_json(value));
    outbox_ = std::make_shared<MlflowOutbox>(
        run_folder(logging_dir_, run_),
        nlohmann::json{
            {"version", MlflowOutbox::version},
            {"server", sender_.server_fingerprint()},
            {"experiment", names_experiment ? settings.experiment_name : run_.project_name},
            {"experiment_id", settings.experiment_id},
            {"run", run_.run_name},
            {"run_id", run_id_for(settings.run_id, run_.run_name)},
            {"time", whole_milliseconds(seconds_since_1970())},
            {"tags", settings.tags},
            {"params", std::move(params)}});
    sender_.add(outbox_);
  }

  void close_outbox() {
    outbox_->save();
    std::exchange(outbox_, nullptr)->close();
  }

  Path logging_dir_;
  MlflowSender sender_{read_mlflow_settings(read_environment())};
  TrackerRun run_;
  std::shared_ptr<MlflowOutbox> outbox_;
  RepeatCounter files_;
};

}  // namespace

std::shared_ptr<BuiltInTracker> make_mlflow_tracker(Path logging_dir) {
  return std::make_shared<MlflowTracker>(std::move(logging_dir));
}

}  // namespace accel::detail
