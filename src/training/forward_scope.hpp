#pragma once

#include <accel/detail/forward.hpp>

#include <optional>

#include "rewrite/sync_batch_norm.hpp"

namespace accel::detail {

/// What is switched on while a prepared model runs.
struct ForwardMode {
  c10::DeviceType device = c10::kCPU;
  std::optional<at::ScalarType> autocast{};
  bool syncs_batch_norm = false;

  /// For `require_mixed_precision`.
  int64_t earlier_opt_outs = 0;
  mutable uint64_t losses = 0;
};

/// Whether this thread is in a statement that reaches into a prepared model with `->`, and began it
/// with gradients on.
bool is_in_member_statement();

}  // namespace accel::detail
