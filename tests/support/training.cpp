#include "support/training.hpp"

#include <ATen/CPUGeneratorImpl.h>

namespace accel::tests {
namespace {

constexpr int64_t recipe_batch_size = 4;

Batch slice_of(const Batch& data, int64_t first, int64_t rows) {
  return {data.data.slice(0, first, first + rows), data.target.slice(0, first, first + rows)};
}

// One update's gradients in plain LibTorch. `window` has its samples.
void accumulate_alone(const Problem& oracle, const Batch& window, int64_t update,
                      int64_t batch_size, int64_t losses_per_batch) {
  const int64_t samples = window.data.size(0);
  const int64_t rows = batch_size / losses_per_batch;
  for (int64_t index = 0; index * rows < samples; ++index) {
    const Batch batch = slice_of(window, index * rows, rows);
    const Place place{update, index / losses_per_batch, index % losses_per_batch};
    (oracle.loss(batch, place) * batch.data.size(0) / samples).backward();
  }
}

AssertionResult train_with(const Recipe& recipe, const MakeOptimizer& make_optimizer,
                           int64_t last_batch_size) {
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

  const int64_t batch_size = recipe_batch_size * ranks;
  const int64_t batches = recipe.updates * window;
  const Batch data = batch_at({}, ((batches - 1) * batch_size) + last_batch_size);
  const auto loader = accelerator.prepare(
      DataLoader(Batch(data.data.cpu().to(recipe.dtype), data.target.cpu().to(recipe.dtype)),
                 {.batch_size = recipe_batch_size}));

  int64_t index = 0;
  for (const Batch& batch : loader) {
    const Place place{index / window, index % window, accelerator.process_index()};
    const bool closes = ++index % window == 0;
    if (place.micro_batch == 0) {
      oracle_optimizer->zero_grad();
      accumulate_alone(oracle,
                       slice_of(data, place.update * window * batch_size, window * batch_size),
                       place.update, batch_size, recipe.has_loss_per_rank ? ranks : 1);
    }
    const auto scope = accelerator.accumulate();
    accelerator.backward(problem.loss(batch, place));
    if (closes) {
      auto same = with_whole(
          [&] { return match(gradients_of(actual), gradients_of(expected), recipe.tolerance); });
      if (!same) return same << " (the gradients of update " << place.update << ")";
    }
    if (recipe.before_step) recipe.before_step(actual);
    optimizer.step();
    optimizer.zero_grad();
    if (closes && recipe.oracle_before_step) recipe.oracle_before_step(expected);
    if (closes) oracle_optimizer->step();
  }
  if (index != batches) return ::testing::AssertionFailure() << index << " batches of " << batches;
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
  const int64_t ranks = Accelerator::instance().num_processes();
  for (size_t index = 0; index < recipe.optimizers.size(); ++index) {
    // The last batch is by turns one that the ranks cannot share equally, and one too small for
    // all.
    const int64_t ragged = index % 2 == 0 ? (2 * ranks) + 1 : std::max<int64_t>(ranks - 1, 1);
    const int64_t last = recipe.has_loss_per_rank ? recipe_batch_size * ranks : ragged;
    if (auto result = train_with(recipe, recipe.optimizers[index], last); !result) {
      return result << " (optimizer " << index << ")";
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace accel::tests
