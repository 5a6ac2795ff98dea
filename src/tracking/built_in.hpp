// The trackers that `log_with` chooses among. docs/tracking.md has their formats.
#pragma once

#include <accel/tracker.hpp>

#include <filesystem>

namespace accel::detail {

/// Unlike a user's tracker, it gets no `finish` when a checkpoint of the same run is loaded. It may
/// get a second `finish`, which turns `Finished` into `Failed`.
class BuiltInTracker : public Tracker {
 public:
  /// After `finish`, sends to a server what is only on disk so far. Any thread may call it.
  virtual void drain(RunStatus /*status*/) {}
};

std::shared_ptr<BuiltInTracker> make_jsonl_tracker(std::filesystem::path logging_dir);
std::shared_ptr<BuiltInTracker> make_tensorboard_tracker(std::filesystem::path logging_dir);
/// Throws if an MLFLOW_ variable is malformed, or in a build without libcurl.
std::shared_ptr<BuiltInTracker> make_mlflow_tracker(std::filesystem::path logging_dir);

}  // namespace accel::detail
