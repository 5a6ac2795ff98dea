// Trains one model through accel and a twin in plain LibTorch, and compares them.
#pragma once

#include "support/checks.hpp"

namespace accel::tests {

using Batch = torch::data::Example<>;
using Weights = std::vector<at::Tensor>;
using MakeOptimizer = std::function<std::unique_ptr<torch::optim::Optimizer>(const Weights&)>;

template <typename Kind, typename Settings>
MakeOptimizer maker(const Settings& settings) {
  return [settings](const Weights& weights) { return std::make_unique<Kind>(weights, settings); };
}

/// One micro-batch of one rank.
struct Place {
  int64_t update = 0;
  int64_t micro_batch = 0;
  int64_t rank = 0;
};

// Batches and MLPs are made on the device.

/// Six float64 inputs and three targets per row, which depend only on the place.
Batch batch_at(Place place, int64_t rows = 4);
/// From six inputs to three outputs, in float64.
torch::nn::Sequential make_mlp(uint64_t seed = 0);
at::Tensor loss_of(torch::nn::Sequential model, const Batch& batch);

std::unique_ptr<torch::optim::Optimizer> make_sgd(const Weights& weights);
std::unique_ptr<torch::optim::Optimizer> make_adamw(const Weights& weights);

/// Collective. Whether the tensors are close to the oracle's, and the same on all ranks.
AssertionResult match(const Weights& actual, const Weights& expected, double tolerance = 1e-12);
Weights gradients_of(const Weights& weights);

/// The same MLP and batches in float32, which is all that autocast acts on.
torch::nn::Sequential make_float_mlp();
Batch float_batch_at(Place place, int64_t rows = 4);

struct Problem {
  std::shared_ptr<torch::nn::Module> module;
  std::function<at::Tensor(const Batch&, Place)> loss;
};

Problem mlp_problem();

/// Every layer is a unit of its own. A hybrid strategy gets groups of two if the ranks allow it.
Options sharded(ShardingStrategy strategy, Options options = {});

struct Recipe {
  /// Called under a different seed on each rank, so that rank 0's weights must be sent around.
  std::function<Problem()> make_problem = mlp_problem;
  int64_t updates = 5;
  double tolerance = 1e-11;
  /// The oracle is always float64.
  at::ScalarType dtype = at::kDouble;
  /// By default SGD, which shows scaling mistakes, and AdamW.
  std::vector<MakeOptimizer> optimizers{make_sgd, make_adamw};
  /// What the oracle does to its gradients before each step.
  std::function<void(const Weights&)> oracle_before_step{};
  std::function<void(const Weights&)> before_step{};
  /// For a loss that reads `Place::rank`, or is no mean over samples. All batches are then full,
  /// and the oracle averages the losses of each rank's rows.
  bool has_loss_per_rank = false;
};

/// Collective. Uses the live Accelerator and its accumulation window. accel reads one epoch from a
/// prepared loader, whose last batch is ragged. The oracle slices the same data by the global batch
/// size. Gradients are compared before each update, and weights at the end.
AssertionResult trains_like_one_process(const Recipe& recipe);

}  // namespace accel::tests
