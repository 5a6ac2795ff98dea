// The numbers are those of the fields in TensorBoard's event.proto and summary.proto, and in its
// hparams plugin's plugin_data.proto.
#include <chrono>

#include "checkpoint/storage/files.hpp"
#include "tracking/built_in.hpp"
#include "tracking/event_file.hpp"
#include "tracking/log_file.hpp"
#include "tracking/values.hpp"

namespace accel::detail {
namespace {

Proto event_at(double wall_time, int64_t step) {
  return Proto().real64(1, wall_time).integer(2, step);
}

Proto metadata_for(std::string_view plugin, const Proto& content = {}) {
  return Proto().message(1, Proto().text(1, plugin).message(2, content));
}

Proto summary_value(const std::string& tag, const LogValue& value) {
  Proto entry = Proto().text(1, tag);
  if (const auto* number = value.get_if<double>()) entry.real32(2, static_cast<float>(*number));
  if (const auto* text = value.get_if<std::string>()) {
    constexpr int string_dtype = 7;
    entry.message(9, metadata_for("text"));
    entry.message(8, Proto().integer(1, string_dtype).message(2, {}).text(8, *text));
  }
  if (const auto* image = value.get_if<Image>()) {
    const auto size = image->pixels.sizes();
    Proto sized = Proto().integer(1, size[1]).integer(2, size[2]).integer(3, size[0]);
    entry.message(4, sized.text(4, as_png(*image)));
  }
  if (const auto* histogram = value.get_if<Histogram>()) {
    const Bins bins(*histogram);
    Proto moments = Proto().real64(1, bins.min).real64(2, bins.max).real64(3, bins.count);
    moments.real64(4, bins.sum).real64(5, bins.sum_of_squares);
    entry.message(5, moments.reals(6, bins.upper_edges).reals(7, bins.counts));
  }
  return entry;
}

Proto hyperparameters(const TrackerRun& run, double wall_time) {
  Proto session;
  for (const auto& [name, value] : run.config) {
    Proto held;
    if (const auto* number = value.get_if<double>()) held.real64(2, *number);
    if (const auto* text = value.get_if<std::string>()) held.text(3, *text);
    session.message(1, Proto().text(1, name).message(2, held));
  }
  session.text(4, run.run_name).real64(5, wall_time);
  constexpr int float_dtype = 1;
  return Proto()
      .text(1, "_hparams_/session_start_info")
      .message(9, metadata_for("hparams", Proto().message(3, session)))
      .message(8, Proto().integer(1, float_dtype).message(2, {}).real32(5, 0));
}

class TensorBoardTracker final : public Tracker {
 public:
  explicit TensorBoardTracker(Path logging_dir) : logging_dir_(std::move(logging_dir)) {}

  void start(const TrackerRun& run) override {
    const std::chrono::duration<double> clock = std::chrono::system_clock::now().time_since_epoch();
    const double now = clock.count();
    // TensorBoard reads a run's files in the order of their names.
    file_ = std::make_unique<LogFile>(run_folder(logging_dir_, run) /
                                      fmt::format("events.out.tfevents.{:.6f}.accel", now));
    file_->add(event_at(now, 0).text(3, "brain.Event:2").record());
    // At each start but a run's first, it drops what earlier files have from this step on.
    const int64_t first_step = run.resumed_after ? *run.resumed_after + 1 : 0;
    file_->add(event_at(now, first_step).message(7, Proto().integer(1, 1)).record());
    if (run.config.empty()) return;
    file_->add(event_at(now, 0).message(5, Proto().message(1, hyperparameters(run, now))).record());
  }

  void log(const LogRecord& record) override {
    Proto summary;
    for (const auto& [name, value] : record.values) summary.message(1, summary_value(name, value));
    file_->add(event_at(record.time, record.step).message(5, summary).record());
  }

  void flush() override { file_->flush(); }

 private:
  Path logging_dir_;
  std::unique_ptr<LogFile> file_;
};

}  // namespace

std::shared_ptr<Tracker> make_tensorboard_tracker(Path logging_dir) {
  return std::make_shared<TensorBoardTracker>(std::move(logging_dir));
}

}  // namespace accel::detail
