#pragma once

#include <accel/detail/forward.hpp>

#include <optional>

#include "rewrite/sync_batch_norm.hpp"

#include "rewrite/rewrite.hpp"

namespace accel::detail {

class TracedModel;

/// What is switched on while a prepared model runs.
struct ForwardMode {
  c10::DeviceType device = c10::kCPU;
  std::optional<at::ScalarType> autocast{};
  /// The model's rewrites, which expire with the Accelerator that prepared it.
  std::weak_ptr<const Rewrites> rewrites{};
  std::weak_ptr<TracedModel> traced{};
};

/// Whether this thread is in a statement that reaches into a prepared model with `->`, and began it
/// with gradients on.
bool is_in_member_statement();

}  // namespace accel::detail
