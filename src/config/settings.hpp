#pragma once

#include <accel/options.hpp>

#include <string>

#include "base/environment.hpp"
#include "base/waiting.hpp"

namespace accel::detail {

/// `Options` with the launcher's choices and the schema's defaults filled in.
struct Settings {
  int64_t gradient_accumulation_steps = 0;
  double gradient_clipping = 0;
  bool sync_with_dataloader = false;
  bool broadcast_buffers = false;
  double bucket_cap_mb = 0;
  std::optional<bool> overlap_communication{};
  Transport transport{};
  Seconds timeout{};
  std::optional<uint64_t> seed{};

  /// Everything that ranks must agree on.
  [[nodiscard]] std::string describe() const;
};

/// Throws if a value is out of range, or asks for something that accel lacks.
Settings resolve_settings(const Options& options, const Environment& environment);

}  // namespace accel::detail
