// Log files and prefixes for one rank's output.
#pragma once

#include "cli/parent.hpp"
#include "config/config.hpp"

namespace accel::detail {

/// Throws if `tee`, `redirects` and `log_dir` make no sense.
void check_output_settings(const Config& config);

/// A pipe or pseudo-terminal that leads a rank's standard output or error through this process.
struct Relay {
  /// The program's end. Not open if the stream needs no relay.
  File writer{};
  File source{};
  Parent::Reader reader{};
};

/// `stream` is 1 or 2. Throws if the log file cannot be opened.
Relay make_relay(const Config& config, int stream, int64_t rank, int64_t local_rank);

}  // namespace accel::detail
