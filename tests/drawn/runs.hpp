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

Options options_for(const Program& program, const Launch& launch, int ranks,
                    const std::filesystem::path& folder);

/// A line for each value that is further off than the program's precision explains.
std::string differences(const Program& program, const Seen& seen, const Expected& expected);

/// Those that DRAWN_SEEDS names, or else the first `count` and the `rare` ones.
std::set<uint64_t> chosen_seeds(uint64_t count, const std::vector<uint64_t>& rare);

/// Collective. Checkpoints go to `folder`.
Seen run_with_accel(const Program& program, const std::filesystem::path& folder);

}  // namespace accel::tests::drawn
