// The numbers are those of the fields in TensorBoard's event.proto and summary.proto, and in its
// hparams plugin's plugin_data.proto.
#include <bit>
#include <cmath>

#include "formats/files.hpp"
#include "tracking/built_in.hpp"
#include "tracking/event_file.hpp"
#include "tracking/log_file.hpp"
#include "tracking/values.hpp"

namespace accel::detail {
namespace {

std::string event_record(double wall_time, int64_t step, const std::string& content) {
  return as_tfrecord(double_field(1, wall_time) + integer_field(2, step) + content);
}

// The fields of a summary's value that hold a scalar tensor for a plugin.
std::string plugin_tensor(std::string_view plugin, std::string_view plugin_data, int dtype,
                          const std::string& element) {
  return bytes_field(9, bytes_field(1, bytes_field(1, plugin) + bytes_field(2, plugin_data))) +
         bytes_field(8, integer_field(1, dtype) + bytes_field(2, "") + element);
}

std::string encode_logged(const LogValue& value) {
  constexpr int string_dtype = 7;
  if (const auto* text = value.get_if<std::string>())
    return plugin_tensor("text", "", string_dtype, bytes_field(8, *text));
  if (const auto* image = value.get_if<Image>()) {
    const auto size = image->pixels.sizes();
    return bytes_field(4, integer_field(1, size[1]) + integer_field(2, size[2]) +
                              integer_field(3, size[0]) + bytes_field(4, as_png(*image)));
  }
  if (const auto* histogram = value.get_if<Histogram>()) {
    const Bins bins(*histogram);
    return bytes_field(5, double_field(1, bins.min) + double_field(2, bins.max) +
                              double_field(3, bins.count) + double_field(4, bins.sum) +
                              double_field(5, bins.sum_of_squares) +
                              doubles_field(6, bins.upper_edges) + doubles_field(7, bins.counts));
  }
  return float_field(2, static_cast<float>(*value.get_if<double>()));
}

std::string encode_hyperparameter(const LogValue& value) {
  if (const auto* text = value.get_if<std::string>()) return bytes_field(3, *text);
  const nlohmann::json exact = hyperparameter_json(value);
  const double number = exact.is_number() ? exact.get<double>() : *value.get_if<double>();
  if (exact.is_boolean()) return integer_field(4, static_cast<int64_t>(number));
  // The plugin's numbers are doubles, which would round a long seed.
  if (exact.is_number_integer() && std::abs(number) >= 0x1p53) return bytes_field(3, exact.dump());
  return double_field(2, number);
}

std::string hyperparameters_record(const TrackerRun& run) {
  const double now = seconds_since_1970();
  std::string session;
  for (const auto& [name, value] : run.config)
    session += bytes_field(1, bytes_field(1, name) + bytes_field(2, encode_hyperparameter(value)));
  session += bytes_field(4, run.run_name) + double_field(5, now);
  constexpr int float_dtype = 1;
  const std::string value =
      bytes_field(1, "_hparams_/session_start_info") +
      plugin_tensor("hparams", bytes_field(3, session), float_dtype, float_field(5, 0));
  return event_record(now, 0, bytes_field(5, bytes_field(1, value)));
}

// One value in an event.
struct CurvePoint {
  std::string tag;
  double time = 0;
  std::string summary_value;
};

using PointsByStep = std::map<int64_t, std::vector<CurvePoint>>;

// In the order in which TensorBoard reads them.
std::vector<std::string> event_files_in(const Path& folder) {
  std::vector<std::string> names = names_in(folder);
  std::erase_if(names, [](const std::string& name) {
    return !name.starts_with("events.out.tfevents.") || !name.ends_with(".accel");
  });
  return names;
}

// Reads a run's events. `on_restart` gets the step from which the values so far are discarded.
void replay_events(const Path& folder, const std::function<void(int64_t, CurvePoint)>& on_point,
                   const std::function<void(int64_t)>& on_restart) {
  bool has_started = false;
  const auto take = [&](std::string_view event) {
    double time = 0;
    int64_t step = 0;
    for (const ProtoField& field : proto_fields(event)) {
      if (field.number == 1) time = std::bit_cast<double>(field.integer);
      if (field.number == 2) step = static_cast<int64_t>(field.integer);
      if (field.number == 7 && std::exchange(has_started, true)) on_restart(step);
      if (field.number != 5) continue;
      for (const ProtoField& value : proto_fields(field.bytes)) {
        const std::string tag(proto_fields(value.bytes).at(0).bytes);
        on_point(step, {tag, time, std::string(value.bytes)});
      }
    }
  };
  for (const std::string& name : event_files_in(folder)) read_records(folder / name, take);
}

// TensorBoard has two readers. The Python one drops all values from the step of a session's start
// on, and otherwise shows a step as often as it comes. The faster one ignores that mark, and drops
// a tag's later values when an earlier step comes. So a value gets into the middle of a curve only
// by a mark, after which all later values are written again.
class TensorBoardTracker final : public BuiltInTracker {
 public:
  explicit TensorBoardTracker(Path logging_dir) : logging_dir_(std::move(logging_dir)) {}

  void start(const TrackerRun& run) override {
    const Path folder = run_folder(logging_dir_, run);
    if (std::exchange(folder_, folder) != folder) {
      events_ = {};
      insertions_.clear();
      has_own_file_ = false;
      events_.add(event_record(seconds_since_1970(), 0, bytes_field(3, "brain.Event:2")));
    }
    may_start_over_ = !run.from_checkpoint;
    last_steps_.clear();
    const auto note_step = [&](int64_t step, const CurvePoint& point) {
      last_steps_[point.tag] = std::max(last_steps_[point.tag], step);
    };
    replay_events(folder_, note_step, [&](int64_t step) { forget_from(step); });
    if (run.resumed_after) restart_at(*run.resumed_after + 1);
    if (!run.config.empty()) events_.add(hyperparameters_record(run));
  }

  void log(const LogRecord& record) override {
    const auto goes_back = [&](const LogValues::value_type& value) {
      const auto last = last_steps_.find(value.first);
      return last != last_steps_.end() && record.step <= last->second;
    };
    // The program starts afresh under the name of an earlier run.
    if (std::exchange(may_start_over_, false) && std::ranges::any_of(record.values, goes_back))
      restart_at(record.step);
    std::string summary;
    for (const auto& value : record.values) {
      const std::string entry = bytes_field(1, value.first) + encode_logged(value.second);
      if (goes_back(value)) {
        insertions_[record.step].push_back({value.first, record.time, entry});
      } else {
        summary += bytes_field(1, entry);
      }
    }
    if (!summary.empty())
      events_.add(event_record(record.time, record.step, bytes_field(5, summary)));
    if (events_.is_large()) write_events();
  }

  // Inserting lengthens the file, so it is done ever more rarely.
  void flush() override {
    write_events();
    if (insertions_.empty() || seconds_since_1970() < inserted_at_ + pause_) return;
    insert();
    inserted_at_ = seconds_since_1970();
    pause_ *= 4;
  }

  void finish(RunStatus /*status*/) override {
    if (!insertions_.empty()) insert();
  }

 private:
  void forget_from(int64_t step) {
    for (auto& [tag, last] : last_steps_) last = std::min(last, step - 1);
  }

  // The reader ignores the first mark of a run, and two do no harm.
  static std::string restart_mark(int64_t step) {
    const std::string mark =
        event_record(seconds_since_1970(), step, bytes_field(7, integer_field(1, 1)));
    return mark + mark;
  }

  void restart_at(int64_t step) {
    events_.add(restart_mark(step));
    forget_from(step);
    insertions_.erase(insertions_.lower_bound(step), insertions_.end());
  }

  // Jobs that share a run take turns, from choosing the file until they have written to it.
  [[nodiscard]] LogFile wait_for_turn() const { return LogFile(folder_ / ".lock"); }

  // A job begins a file, since a kill may have torn the last one. The Python reader follows only
  // the last file, so from then on other jobs of the run write there too.
  Path current_file() {
    const std::vector<std::string> names = event_files_in(folder_);
    if (has_own_file_ && !names.empty()) return folder_ / names.back();
    std::string name = fmt::format("events.out.tfevents.{:.6f}.accel", seconds_since_1970());
    // Another host's clock may be ahead.
    if (!names.empty() && name <= names.back()) name = names.back() + ".accel";
    return folder_ / name;
  }

  void write_events() {
    if (events_.empty()) return;
    const LogFile turn = wait_for_turn();
    LogFile file(current_file());
    events_.append_to(file);
    has_own_file_ = true;
  }

  void insert() {
    write_events();
    const LogFile turn = wait_for_turn();
    LogFile file(current_file());
    const int64_t first = insertions_.begin()->first;
    PointsByStep points;
    replay_events(
        folder_,
        [&](int64_t step, CurvePoint point) {
          if (step >= first) points[step].push_back(std::move(point));
        },
        [&](int64_t step) { points.erase(points.lower_bound(step), points.end()); });
    bool has_changed = false;
    for (const auto& [step, newer] : insertions_) {
      for (const CurvePoint& point : newer) has_changed |= put(point, points[step]);
    }
    if (has_changed) file.append(restart_mark(first) + events_of(points));
    insertions_.clear();
  }

  // Replaces the step's value of the point's tag. Returns false if the two are equal.
  static bool put(const CurvePoint& point, std::vector<CurvePoint>& step) {
    if (std::ranges::count(step, point.summary_value, &CurvePoint::summary_value) > 0) return false;
    std::erase_if(step, [&](const CurvePoint& old) { return old.tag == point.tag; });
    step.push_back(point);
    return true;
  }

  static std::string events_of(const PointsByStep& points) {
    std::string events;
    for (const auto& [step, values] : points) {
      for (const CurvePoint& point : values)
        events +=
            event_record(point.time, step, bytes_field(5, bytes_field(1, point.summary_value)));
    }
    return events;
  }

  Path logging_dir_;
  Path folder_;
  WriteBuffer events_;
  bool has_own_file_ = false;
  bool may_start_over_ = false;
  /// The last step that each tag had when the run started.
  std::map<std::string, int64_t> last_steps_;
  /// Values that belong in the middle of a curve, and are not written yet.
  PointsByStep insertions_;
  double inserted_at_ = 0;
  double pause_ = 1;
};

}  // namespace

std::shared_ptr<BuiltInTracker> make_tensorboard_tracker(Path logging_dir) {
  return std::make_shared<TensorBoardTracker>(std::move(logging_dir));
}

}  // namespace accel::detail
