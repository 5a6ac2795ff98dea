// The trackers that `log_with` chooses among. docs/tracking.md has their formats.
#pragma once

#include <accel/tracker.hpp>

#include <filesystem>

#include "base/environment.hpp"

namespace accel::detail {

std::shared_ptr<Tracker> make_jsonl_tracker(std::filesystem::path logging_dir);
std::shared_ptr<Tracker> make_tensorboard_tracker(std::filesystem::path logging_dir);
/// Throws if the variables name no server, or this build cannot speak HTTP. It does not connect.
std::shared_ptr<Tracker> make_mlflow_tracker(const Environment& environment);

}  // namespace accel::detail
