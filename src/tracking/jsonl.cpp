#include <fstream>

#include "checkpoint/storage/files.hpp"
#include "tracking/built_in.hpp"
#include "tracking/log_file.hpp"
#include "tracking/values.hpp"

namespace accel::detail {
namespace {

constexpr int jsonl_version = 1;

// A kill can leave half a line.
bool ends_inside_line(const Path& path) {
  std::ifstream file(path, std::ios::binary);
  return file.seekg(-1, std::ios::end) && file.get() != '\n';
}

class JsonlTracker final : public Tracker {
 public:
  explicit JsonlTracker(Path logging_dir) : logging_dir_(std::move(logging_dir)) {}

  void start(const TrackerRun& run) override {
    folder_ = run_folder(logging_dir_, run);
    const Path path = folder_ / "metrics.jsonl";
    file_ = std::make_unique<LogFile>(path);
    if (ends_inside_line(path)) file_->add("\n");
    add({{"type", "start"},
         {"version", jsonl_version},
         {"project", run.project_name},
         {"run", run.run_name},
         {"resumed_after", run.resumed_after ? Line(*run.resumed_after) : Line()},
         {"config", describe(run.config, 0)}});
  }

  void log(const LogRecord& record) override {
    add({{"type", "log"},
         {"step", record.step},
         {"time", record.time},
         {"values", describe(record.values, record.step)}});
  }

  void flush() override { file_->flush(); }

  void finish(RunStatus status) override {
    add({{"type", "end"}, {"status", status == RunStatus::Finished ? "finished" : "failed"}});
    flush();
  }

 private:
  using Line = nlohmann::ordered_json;

  void add(const Line& line) { file_->add(line.dump() + '\n'); }

  [[nodiscard]] Line describe(const LogValues& values, int64_t step) const {
    Line described = Line::object();
    for (const auto& [name, value] : values) {
      if (const auto* number = value.get_if<double>()) described[name] = as_json(*number);
      if (const auto* text = value.get_if<std::string>()) described[name] = *text;
      if (const auto* histogram = value.get_if<Histogram>()) {
        const Bins bins(*histogram);
        const std::vector<int64_t> counts(bins.counts.begin(), bins.counts.end());
        described[name] = {{"min", bins.min}, {"max", bins.max}, {"counts", counts}};
      }
      if (const auto* image = value.get_if<Image>()) {
        const std::string place = fmt::format("images/{}/{}.png", as_file_name(name), step);
        std::error_code ignored;
        remove(folder_ / place, ignored);
        LogFile png(folder_ / place);
        png.add(as_png(*image));
        png.flush();
        described[name] = {{"image", place}};
      }
    }
    return described;
  }

  Path logging_dir_;
  Path folder_;
  std::unique_ptr<LogFile> file_;
};

}  // namespace

std::shared_ptr<Tracker> make_jsonl_tracker(Path logging_dir) {
  return std::make_shared<JsonlTracker>(std::move(logging_dir));
}

}  // namespace accel::detail
