#include "parallel/data_parallel.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "base/report.hpp"
#include "comm/operations.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// A sharded weight may have a whole gradient that awaits its reduction, besides its shard's.
template <typename Function>
void for_each_gradient(Parameter& parameter, Function function) {
  function(parameter.weight.mutable_grad(), parameter.set_aside);
  if (parameter.sharded) function(parameter.original.mutable_grad(), parameter.sharded->set_aside);
}

}  // namespace

Replicas DataParallel::replicas() {
  std::erase_if(replicas_, [](const auto& replica) { return replica.expired(); });
  return {replicas_.begin(), replicas_.end()};
}

std::vector<Parameter*> DataParallel::parameters() {
  std::vector<Parameter*> all;
  for (const auto& replica : replicas()) {
    const auto own = replica->all_parameters();
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

std::vector<Parameter*> DataParallel::parameters_of(std::span<const at::Tensor> weights) {
  std::unordered_set<void*> chosen;
  for (const auto& weight : weights) chosen.insert(identity(weight));
  auto found = parameters();
  std::erase_if(found,
                [&](Parameter* known) { return !chosen.contains(identity(known->original)); });
  return found;
}

void DataParallel::average_weights(const std::vector<Parameter*>& parameters) {
  std::vector<at::Tensor> values;
  std::vector<const Parameter*> trainable;
  for (const Parameter* parameter : parameters) {
    if (!parameter->weight.requires_grad()) continue;
    trainable.push_back(parameter);
    values.push_back(parameter->exact_values());
  }
  ranks_->require_same(fmt::format("the averaging of weights, {} tensors", values.size()),
                       "Train the same weights on all ranks.");
  average_in_place(*ranks_, values);
  for (const Parameter* parameter : trainable) {
    bump_version(parameter->weight);
    if (parameter->master) parameter->master->publish();
  }
}

void DataParallel::drop_gradients() {
  reducer_->settle();
  if (sharding_) sharding_->group().gatherer.evict_all();
  for (Parameter* parameter : parameters()) {
    for_each_gradient(*parameter, [](at::Tensor& gradient, at::Tensor& set_aside) {
      gradient.reset();
      set_aside.reset();
    });
    parameter->touched = false;
    parameter->spoiled_at = 0;
  }
}

void DataParallel::accumulate_gradients(const std::function<void()>& backward, bool may_send) {
  sharding_ ? sharding_->run_backward(backward, may_send && mixes_early()) : backward();
}

void DataParallel::add_stage_gradients(const std::function<void()>& work) {
  // The stages' mean will be taken, and must come out as the sum of their parts.
  const auto scale_tied = [&](double power) {
    for (Parameter* parameter : model_parallel_ ? parameters() : std::vector<Parameter*>()) {
      const auto ties = static_cast<double>(model_parallel_->ties_of(parameter->original));
      for_each_gradient(*parameter, [&](const at::Tensor& gradient, const at::Tensor& /*aside*/) {
        if (ties > 1 && gradient.defined()) gradient.mul_(std::pow(ties, power));
      });
    }
  };
  scale_tied(-1);
  work();
  scale_tied(1);
  if (model_parallel_) model_parallel_->fill_tied_gradients(parameters());
}

void DataParallel::require_undivided(std::string_view call) const {
  if (model_parallel_) fail("{} does not work with a tp_size or pp_size above 1", call);
}

void DataParallel::reduce_gradients(const std::function<void()>& backward, double loss_scale) {
  average_over_data(backward, loss_scale);
  if (model_parallel_) model_parallel_->average_copies(parameters());
}

void DataParallel::average_over_data(const std::function<void()>& backward, double loss_scale) {
  if (gradient_ranks().size() == 1 && !sharding_) {
    backward();
    for (Parameter* parameter : parameters()) parameter->touched = false;
    return;
  }
  const Replicas all = replicas();
  reducer_->begin(all, loss_scale);
  try {
    sharding_ ? sharding_->run_backward(backward, /*reduces=*/true) : backward();
  } catch (...) {
    reducer_->abandon();
    throw;
  }
  reducer_->finish();

  Replicas shards;
  for (const auto& replica : all) {
    if (replica->shards) shards.push_back(replica->shards);
  }
  if (shard_reducer_) {
    shard_reducer_->begin(shards, loss_scale);
    shard_reducer_->finish();
  }
  for (const auto& replica : shards) {
    for (const auto& parameter : replica->parameters) parameter->touched = false;
  }
}

void DataParallel::publish(std::span<const at::Tensor> weights) {
  if (!sharding_ && !low_precision_) return;
  auto updated = parameters_of(weights);
  std::erase_if(updated,
                [](const Parameter* parameter) { return !parameter->weight.grad().defined(); });
  for (const Parameter* parameter : updated) {
    if (parameter->master) parameter->master->publish();
  }
  if (sharding_) sharding_->publish(updated, "optimizer.step()");
}

void DataParallel::broadcast_buffers() {
  if (ranks_->size() == 1) return;
  std::vector<at::Tensor> buffers;
  size_t bytes = 0;
  for (const auto& replica : replicas()) {
    if (replica->is_optimizers) continue;
    for (const auto& [name, buffer] : replica->model.buffers())
      bytes += buffers.emplace_back(buffer).nbytes();
  }
  if (buffers.empty()) return;
  ranks_->require_same(fmt::format("the broadcast of buffers, {} bytes", bytes),
                       "Keep buffers the same size on all ranks, or set broadcast_buffers=false.");
  copy_from_rank(*ranks_, buffer_source_, buffers);
}

bool DataParallel::has_local_gradients() {
  return std::ranges::any_of(parameters(), [&](const Parameter* parameter) {
    if (parameter->sharded) return parameter->sharded->has_whole_gradient();
    // One process has no slots to compare with.
    return gradient_ranks().size() == 1 && !sharding_
               ? parameter->touched && parameter->weight.grad().defined()
               : parameter->has_local_gradient();
  });
}

void DataParallel::distrust_gradients() {
  for (Parameter* parameter : parameters()) parameter->touched = true;
}

void DataParallel::set_gradients_aside() {
  for (Parameter* parameter : parameters()) {
    for_each_gradient(*parameter, [](at::Tensor& gradient, at::Tensor& set_aside) {
      set_aside = std::exchange(gradient, {});
    });
    parameter->touched = false;
  }
}

void DataParallel::scale_gradients(double factor) {
  for (Parameter* parameter : parameters()) {
    for_each_gradient(*parameter, [&](const at::Tensor& gradient, const at::Tensor& /*set_aside*/) {
      if (gradient.defined()) gradient.mul_(factor);
    });
  }
}

void DataParallel::restore_gradients() {
  for (Parameter* parameter : parameters()) {
    for_each_gradient(*parameter, [&](at::Tensor& gradient, at::Tensor& set_aside) {
      auto earlier = std::exchange(set_aside, {});
      if (!earlier.defined()) return;
      gradient = gradient.defined() ? gradient.add_(earlier) : earlier;
      parameter->touched = true;
    });
  }
}

void DataParallel::drop_set_aside(std::span<const at::Tensor> weights) {
  for (Parameter* parameter : parameters_of(weights)) {
    for_each_gradient(*parameter,
                      [](auto& /*gradient*/, at::Tensor& set_aside) { set_aside.reset(); });
  }
}

void DataParallel::require_none_summoned(std::string_view call) {
  if (std::ranges::none_of(parameters(), &Parameter::is_summoned)) return;
  fail("{} cannot run inside summon_full_params(). Train outside it.", call);
}

std::optional<std::string> DataParallel::find_cleared_gradient() {
  for (const Parameter* parameter : parameters()) {
    const bool has_any = parameter->weight.grad().defined() || parameter->original.grad().defined();
    if (parameter->touched && !has_any) return parameter->name;
  }
  return std::nullopt;
}

}  // namespace accel::detail
