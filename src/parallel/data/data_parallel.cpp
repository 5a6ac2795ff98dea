#include "parallel/data/data_parallel.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "base/report.hpp"
#include "comm/operations.hpp"
#include "parallel/data/sparse_buffers.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// A sharded weight may have a whole gradient that awaits its reduction, besides its shard's.
void multiply_gradient(const Parameter& parameter, double factor) {
  if (parameter.weight.grad().defined()) parameter.weight.grad().mul_(factor);
  if (parameter.sharded && parameter.original.grad().defined())
    parameter.original.grad().mul_(factor);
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
    values.push_back(untracked(parameter->weight));
  }
  ranks_->require_same(fmt::format("the averaging of weights, {} tensors", values.size()),
                       "Train the same weights on all ranks.");
  average_in_place(*ranks_, values);
  for (const Parameter* parameter : trainable) bump_version(parameter->weight);
}

void DataParallel::drop_gradients() {
  reducer_->settle();
  if (sharding_) sharding_->group().gatherer.evict_all();
  for (Parameter* parameter : parameters()) parameter->drop_gradient();
}

void DataParallel::inspect(Parameter& parameter) {
  static std::atomic<int64_t> clock = 0;
  if (inspects_gradients_ && parameter.spoiled_at == 0 && !is_all_finite(parameter.original.grad()))
    parameter.spoiled_at = ++clock;
  if (is_in_own_backward_ || !parameter.original.grad().defined()) return;
  parameter.touched = true;
  if (gradient_ranks().size() == 1) return;
  has_plain_gradients_ = true;
  parameter.plain_backward.note(parameter);
}

void DataParallel::settle_plain_gradients() {
  if (!has_plain_gradients_.exchange(false)) return;
  for (Parameter* parameter : parameters()) parameter->plain_backward.settle(*parameter);
}

void DataParallel::run_own(const std::function<void()>& backward, bool reduces) {
  is_in_own_backward_ = true;
  const auto leave = c10::make_scope_exit([&] { is_in_own_backward_ = false; });
  sharding_ ? sharding_->run_backward(backward, reduces) : backward();
}

void DataParallel::accumulate_gradients(const std::function<void()>& backward, bool may_send) {
  run_own(backward, may_send && mixes_early());
}

void DataParallel::add_stage_gradients(const std::function<void()>& work) {
  // The stages' mean will be taken, and must come out as the sum of their parts.
  const auto scale_tied = [&](double power) {
    for (const Parameter* parameter : model_parallel_ ? parameters() : std::vector<Parameter*>()) {
      const auto ties = static_cast<double>(model_parallel_->ties_of(parameter->original));
      if (ties > 1) multiply_gradient(*parameter, std::pow(ties, power));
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
    run_own(backward, /*reduces=*/true);
    for (Parameter* parameter : parameters()) parameter->touched = false;
    return;
  }
  const Replicas all = replicas();
  reducer_->begin(all, loss_scale);
  try {
    run_own(backward, /*reduces=*/true);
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
  if (!sharding_) return;
  auto updated = parameters_of(weights);
  std::erase_if(updated,
                [](const Parameter* parameter) { return !parameter->weight.grad().defined(); });
  sharding_->publish(updated, "optimizer.step()");
}

void DataParallel::average_buffers() {
  if (!shares_buffers_ || ranks_->size() == 1) return;
  std::vector<at::Tensor> buffers;
  std::vector<at::Tensor> sparse;
  std::unordered_set<void*> listed;
  for (const auto& replica : replicas()) {
    for (const auto& [name, buffer] : replica->model.buffers()) {
      if (listed.insert(identity(buffer)).second)
        (buffer.layout() == at::kStrided ? buffers : sparse).push_back(buffer);
    }
  }
  detail::average_buffers(*ranks_, buffers, buffer_sources_);
  average_sparse_buffers(*ranks_, sparse, buffer_sources_);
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

void DataParallel::scale_gradients(double factor) {
  for (const Parameter* parameter : parameters()) multiply_gradient(*parameter, factor);
}

void DataParallel::require_none_summoned(std::string_view call) {
  if (std::ranges::none_of(parameters(), &Parameter::is_summoned)) return;
  fail("{} cannot run inside summon_full_params(). Train outside it.", call);
}

}  // namespace accel::detail
