// The order of an epoch's samples.
#pragma once

#include <accel/data_loader.hpp>

#include <vector>

namespace accel::detail {

struct Order {
  int64_t samples = 0;
  /// The dataset's index at each place. Empty if they are equal.
  std::vector<size_t> indices{};
  /// As in `BatchPlan`.
  std::vector<int64_t> batch_ends{};
};

/// Leaves the global generator as it was. A shuffle is `randperm` under `seed + epoch`, like that
/// of Accelerate's seedable sampler.
Order make_order(const DataLoaderOptions& options, std::optional<size_t> dataset_size,
                 uint64_t seed, int64_t epoch);

/// Whether the sampler picks one rank's samples by itself.
bool divides_among_ranks(const torch::data::samplers::Sampler<>& sampler);

}  // namespace accel::detail
