#include <fstream>
#include <set>

#include "formats/files.hpp"
#include "tracking/built_in.hpp"
#include "tracking/log_file.hpp"
#include "tracking/values.hpp"

namespace accel::detail {
namespace {

constexpr int jsonl_version = 1;

// Lines are put together as text, since a JSON object that keeps its keys in order takes quadratic
// time to fill.
std::string log_line(int64_t step, const nlohmann::json& time, const nlohmann::json& values) {
  return fmt::format("{{\"type\":\"log\",\"step\":{},\"time\":{},\"values\":{}}}\n", step,
                     time.dump(), values.dump());
}

std::string end_line(RunStatus status) {
  return fmt::format("{{\"type\":\"end\",\"status\":\"{}\"}}\n",
                     status == RunStatus::Finished ? "finished" : "failed");
}

// Null unless the line is a whole record of values.
nlohmann::json record_in_line(const std::string& line) {
  auto record = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
  const bool is_whole =
      record.is_object() && record["step"].is_number_integer() && record["values"].is_object();
  return is_whole ? std::move(record) : nlohmann::json();
}

// A writer that was killed can leave half a line.
void append_lines(const Path& path, WriteBuffer& lines) {
  LogFile file(path);
  if (file.size() > 0 && !file.ends_with("\n")) file.append("\n");
  lines.append_to(file);
}

class JsonlTracker final : public BuiltInTracker {
 public:
  explicit JsonlTracker(Path logging_dir) : logging_dir_(std::move(logging_dir)) {}

  void start(const TrackerRun& run) override {
    const Path folder = run_folder(logging_dir_, run);
    if (std::exchange(folder_, folder) != folder) lines_ = {};
    past_ = {};
    has_finished_ = false;
    if (run.from_checkpoint) read_past(run.resumed_after);
    nlohmann::json config = nlohmann::json::object();
    for (const auto& [name, value] : run.config) config[name] = hyperparameter_json(value);
    lines_.add(fmt::format(
        "{{\"type\":\"start\",\"version\":{},\"project\":{},\"run\":{},\"resumed_after\":{},"
        "\"config\":{}}}\n",
        jsonl_version, nlohmann::json(run.project_name).dump(), nlohmann::json(run.run_name).dump(),
        run.resumed_after ? std::to_string(*run.resumed_after) : "null", config.dump()));
  }

  void log(const LogRecord& record) override {
    nlohmann::json values = nlohmann::json::object();
    for (const auto& [name, value] : record.values) {
      values[name] = describe(name, value, record.step);
      const auto reached = past_.last_steps.find(name);
      if (reached == past_.last_steps.end() || record.step > reached->second) continue;
      if (past_.seen_again.emplace(record.step, name).second)
        past_.superseded.emplace(record.step, name);
    }
    lines_.add(log_line(record.step, record.time, values));
    if (lines_.is_large()) flush();
  }

  void flush() override {
    if (past_.valid_until || !past_.superseded.empty()) move_superseded();
    if (!lines_.empty()) append_lines(path(), lines_);
  }

  void finish(RunStatus status) override {
    // A second call corrects the first, when the process fails after all.
    if (std::exchange(has_finished_, true) && lines_.empty()) {
      if (!is_present(path())) return;
      LogFile file(path());
      const std::string wrong = end_line(RunStatus::Finished);
      if (file.ends_with(wrong)) file.truncate(file.size() - std::ssize(wrong));
    }
    lines_.add(end_line(status));
    append_lines(path(), lines_);
  }

 private:
  /// What metrics.jsonl held when a checkpoint was loaded.
  struct Past {
    std::map<std::string, int64_t> last_steps;
    std::set<std::pair<int64_t, std::string>> seen_again;
    /// These values, and all after `valid_until`, have yet to move to superseded.jsonl.
    std::set<std::pair<int64_t, std::string>> superseded;
    std::optional<int64_t> valid_until;
  };

  [[nodiscard]] Path path() const { return folder_ / "metrics.jsonl"; }

  void read_past(std::optional<int64_t> resumed_after) {
    std::ifstream file(path());
    for (std::string line; std::getline(file, line);) {
      const nlohmann::json record = record_in_line(line);
      if (record.is_null()) continue;
      const int64_t step = record["step"];
      if (resumed_after && step > *resumed_after) {
        past_.valid_until = resumed_after;
        continue;
      }
      for (const auto& value : record["values"].items()) {
        int64_t& last = past_.last_steps[value.key()];
        last = std::max(last, step);
      }
    }
  }

  // Adds the line to `kept` or to `moved`, or a part of it to each.
  void sort_line(const std::string& line, WriteBuffer& kept, WriteBuffer& moved) const {
    nlohmann::json record = record_in_line(line);
    if (record.is_null()) return kept.add(line + '\n');
    const int64_t step = record["step"];
    if (past_.valid_until && step > *past_.valid_until) return moved.add(line + '\n');
    nlohmann::json& values = record["values"];
    nlohmann::json old = nlohmann::json::object();
    for (const auto& value : values.items()) {
      if (past_.superseded.contains({step, value.key()})) old[value.key()] = value.value();
    }
    if (old.empty()) return kept.add(line + '\n');
    for (const auto& value : old.items()) values.erase(value.key());
    moved.add(log_line(step, record["time"], old));
    if (!values.empty()) kept.add(log_line(step, record["time"], values));
  }

  void move_superseded() {
    const LogFile file(path());
    const Path copy = folder_ / ".metrics.jsonl.new";
    bool is_replaced = false;
    try {
      is_replaced = rewrite(file, copy);
    } catch (const Error& error) {
      // A disk without room for the copy may still take new lines.
      about_repeats_(fmt::format("{} keeps steps that are logged again: {}", shown(path()),
                                 without_label(error.what())));
    }
    std::error_code ignored;
    if (!is_replaced) remove(copy, ignored);
    past_.superseded.clear();
    past_.valid_until.reset();
  }

  // Returns false if there is nothing to move.
  [[nodiscard]] bool rewrite(const LogFile& file, const Path& scratch) const {
    LogFile copy(scratch);
    copy.truncate(0);
    WriteBuffer kept;
    WriteBuffer moved;
    bool has_moved = false;
    const auto write = [&] {
      kept.append_to(copy);
      if (moved.empty()) return;
      append_lines(folder_ / "superseded.jsonl", moved);
      has_moved = true;
    };
    std::ifstream lines(path());
    for (std::string line; std::getline(lines, line);) {
      sort_line(line, kept, moved);
      if (kept.is_large() || moved.is_large()) write();
    }
    if (!lines.eof()) fail("cannot read {}", shown(path()));
    write();
    if (has_moved) copy.replace(file);
    return has_moved;
  }

  nlohmann::json describe(const std::string& name, const LogValue& value, int64_t step) {
    if (const auto* text = value.get_if<std::string>()) return *text;
    if (const auto* histogram = value.get_if<Histogram>()) {
      const Bins bins(*histogram);
      const std::vector<int64_t> counts(bins.counts.begin(), bins.counts.end());
      return {{"min", bins.min}, {"max", bins.max}, {"counts", counts}};
    }
    if (const auto* image = value.get_if<Image>()) {
      const Path place = folder_ / "images" / as_file_name(name) / fmt::format("{}.png", step);
      LogFile png(reserve_file(place, images_.count(name, step)));
      png.append(as_png(*image));
      return {{"image", png.path().lexically_relative(folder_).string()}};
    }
    return as_json(*value.get_if<double>());
  }

  Path logging_dir_;
  Path folder_;
  WriteBuffer lines_;
  Past past_;
  RepeatCounter images_;
  bool has_finished_ = false;
  OneTimeWarning about_repeats_;
};

}  // namespace

std::shared_ptr<BuiltInTracker> make_jsonl_tracker(Path logging_dir) {
  return std::make_shared<JsonlTracker>(std::move(logging_dir));
}

}  // namespace accel::detail
