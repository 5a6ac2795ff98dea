#pragma once

#include <accel/options.hpp>

#include <string>

#include "base/environment.hpp"
#include "base/waiting.hpp"

namespace accel::detail {

/// `Options` with the launcher's choices and the defaults filled in.
struct Settings {
  int64_t gradient_accumulation_steps = 1;
  bool sync_with_dataloader = true;
  bool broadcast_buffers = true;
  double bucket_cap_mb = 25;
  std::optional<bool> overlap_communication;
  Transport transport = Transport::Auto;
  Seconds timeout = std::chrono::minutes(30);

  /// Everything that ranks must agree on.
  [[nodiscard]] std::string describe() const;
};

/// Throws if a value is out of range.
Settings resolve_settings(const Options& options, const Environment& environment);

}  // namespace accel::detail
