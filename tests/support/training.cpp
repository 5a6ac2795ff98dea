#include "support/training.hpp"

#include <ATen/CPUGeneratorImpl.h>

namespace accel::tests {
namespace {

AssertionResult train_with(const Recipe& recipe, const MakeOptimizer& make_optimizer) {
  Accelerator& accelerator = Accelerator::instance();
  const int64_t window = accelerator.gradient_accumulation_steps();
  const int ranks = accelerator.num_processes();
  torch::manual_seed(0);
  const Problem oracle = recipe.make_problem();
  torch::manual_seed(accelerator.process_index());
  const Problem problem = recipe.make_problem();
  oracle.module->to(device());
  if (recipe.dtype != at::kDouble) problem.module->to(recipe.dtype);
  const Weights expected = oracle.module->parameters();
  const Weights actual = problem.module->parameters();
  const auto oracle_optimizer = make_optimizer(expected);
  const auto plain_optimizer = make_optimizer(actual);
  const auto model = accelerator.prepare(problem.module);
  const auto optimizer = accelerator.prepare(*plain_optimizer);
  const auto with_whole = [&](const std::function<AssertionResult()>& check) {
    if (accelerator.distributed_type() != DistributedType::FSDP && device().is_cpu())
      return check();
    AssertionResult result(false);
    accelerator.summon_full_params(model, [&] { result = check(); }, {.with_grads = true});
    return result;
  };

  for (int64_t update = 0; update < recipe.updates; ++update) {
    oracle_optimizer->zero_grad();
    for (int64_t index = 0; index < window * ranks; ++index) {
      const Place place{.update = update, .micro_batch = index / ranks, .rank = index % ranks};
      (oracle.loss(batch_at(place), place) / (window * ranks)).backward();
    }
    for (int64_t micro_batch = 0; micro_batch < window; ++micro_batch) {
      const Place place{update, micro_batch, accelerator.process_index()};
      const auto scope = accelerator.accumulate();
      const Batch batch = batch_at(place);
      accelerator.backward(
          problem.loss({batch.data.to(recipe.dtype), batch.target.to(recipe.dtype)}, place));
      if (accelerator.sync_gradients()) {
        auto same = with_whole(
            [&] { return match(gradients_of(actual), gradients_of(expected), recipe.tolerance); });
        if (!same) return same << " (the gradients of update " << update << ")";
      }
      if (recipe.before_step) recipe.before_step(actual);
      optimizer.step();
      optimizer.zero_grad();
    }
    if (recipe.oracle_before_step) recipe.oracle_before_step(expected);
    oracle_optimizer->step();
  }
  return with_whole([&] { return match(actual, expected, recipe.tolerance); });
}

}  // namespace

Batch batch_at(Place place, int64_t rows) {
  const auto generator =
      at::detail::createCPUGenerator((((place.update * 64) + place.micro_batch) * 64) + place.rank);
  return {on_device(at::randn({rows, 6}, generator, at::kDouble)),
          on_device(at::randn({rows, 3}, generator, at::kDouble))};
}

torch::nn::Sequential make_mlp(uint64_t seed) {
  using namespace torch::nn;
  torch::manual_seed(seed);
  Sequential mlp(Linear(6, 37), Tanh(), Linear(37, 19), Tanh(), Linear(19, 3));
  mlp->to(device(), at::kDouble);
  return mlp;
}

torch::nn::Sequential make_float_mlp() {
  auto mlp = make_mlp();
  mlp->to(at::kFloat);
  return mlp;
}

Batch float_batch_at(Place place, int64_t rows) {
  const Batch batch = batch_at(place, rows);
  return {batch.data.to(at::kFloat), batch.target.to(at::kFloat)};
}

at::Tensor loss_of(torch::nn::Sequential model, const Batch& batch) {
  return at::mse_loss(model->forward(batch.data), batch.target);
}

Options sharded(ShardingStrategy strategy, Options options) {
  options.sharding_strategy = strategy;
  options.min_num_params = 1;
  if (strategy >= ShardingStrategy::HYBRID_SHARD && detail::launched_ranks() % 2 == 0) {
    options.dp_shard_size = 2;
  }
  return options;
}

Problem mlp_problem() {
  const auto mlp = make_mlp(at::detail::getDefaultCPUGenerator().current_seed());
  return {mlp.ptr(), [mlp](const Batch& batch, Place) { return loss_of(mlp, batch); }};
}

std::unique_ptr<torch::optim::Optimizer> make_sgd(const Weights& weights) {
  using namespace torch::optim;
  return std::make_unique<SGD>(weights, SGDOptions(0.05).momentum(0.9).weight_decay(0.01));
}

std::unique_ptr<torch::optim::Optimizer> make_adamw(const Weights& weights) {
  // A larger epsilon than usual, so that rounding errors in tiny gradients are not blown up.
  return std::make_unique<torch::optim::AdamW>(weights, torch::optim::AdamWOptions(0.01).eps(1e-4));
}

AssertionResult match(const Weights& actual, const Weights& expected, double tolerance) {
  if (actual.size() != expected.size()) return ::testing::AssertionFailure() << "lengths differ";
  // No rank may leave before the last collective.
  std::string faults;
  for (size_t index = 0; index < actual.size(); ++index) {
    const at::Tensor dense = actual[index].defined() ? actual[index].to_dense() : at::Tensor();
    for (const auto& result :
         {same_on_all_ranks(dense), close(dense, expected[index], tolerance)}) {
      if (!result) faults += fmt::format("tensor {}: {}\n", index, result.message());
    }
  }
  return AssertionResult(faults.empty()) << faults;
}

Weights gradients_of(const Weights& weights) {
  Weights gradients;
  for (const auto& weight : weights) gradients.push_back(weight.grad());
  return gradients;
}

AssertionResult trains_like_one_process(const Recipe& recipe) {
  for (size_t index = 0; index < recipe.optimizers.size(); ++index) {
    if (auto result = train_with(recipe, recipe.optimizers[index]); !result) {
      return result << " (optimizer " << index << ")";
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace accel::tests
