// The two ways to run a drawn program.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>

#include "drawn/program.hpp"

namespace accel::tests::drawn {

/// What a program sees: weights, outputs and gradient norms. Each label says when and what.
using Seen = std::map<std::string, at::Tensor>;

struct Expectation {
  at::Tensor value;
  /// What an error is measured against: how far a weight has moved, or else the value's size.
  double scale = 0;
};
using Expected = std::map<std::string, Expectation>;

/// In this process alone, on the global batch and without accel. `loss_factor` plants a fault.
Expected run_in_plain_libtorch(const Program& program, double loss_factor = 1);

/// Collective. Checkpoints go to `folder`.
Seen run_with_accel(const Program& program, const std::filesystem::path& folder);

}  // namespace accel::tests::drawn
