#pragma once

#include <accel/detail/forward.hpp>

#include <optional>

#include "parallel/sync_batch_norm.hpp"

namespace accel::detail {

/// What is switched on while a prepared model runs.
struct ForwardMode {
  c10::DeviceType device = c10::kCPU;
  std::optional<at::ScalarType> autocast{};
  /// Empty unless all BatchNorm layers are to be synchronised.
  std::weak_ptr<BatchGroup> batch_group{};
};

}  // namespace accel::detail
