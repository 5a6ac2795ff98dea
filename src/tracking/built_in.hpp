// The trackers that `log_with` chooses among. docs/tracking.md has their formats.
//
// Unlike a user's, they get no `finish` when a load leaves the run the same. And `finish` may come
// a second time, to turn `Finished` into `Failed`.
#pragma once

#include <accel/tracker.hpp>

#include <filesystem>

#include "tracking/mlflow_sender.hpp"

namespace accel::detail {

std::shared_ptr<Tracker> make_jsonl_tracker(std::filesystem::path logging_dir);
std::shared_ptr<Tracker> make_tensorboard_tracker(std::filesystem::path logging_dir);
/// It only writes to the disk, from where `sender` takes the values to the server.
std::shared_ptr<Tracker> make_mlflow_tracker(std::filesystem::path logging_dir,
                                             std::shared_ptr<MlflowSender> sender);

}  // namespace accel::detail
