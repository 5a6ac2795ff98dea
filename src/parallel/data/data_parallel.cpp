#include "parallel/data/data_parallel.hpp"

#include <algorithm>

#include "base/report.hpp"
#include "comm/operations.hpp"
#include "parallel/data/plain_backward.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {

DataParallel::DataParallel(WeightStore& store, GradientReducer::Settings settings)
    : store_(store),
      groups_(store.job().groups),
      sharding_(store.sharding()),
      reducer_(groups_.gradient, settings) {
  if (groups_.replicate && groups_.replicate->size() > 1) {
    replica_reducer_.emplace(groups_.replicate,
                             GradientReducer::Settings{.bucket_bytes = settings.bucket_bytes,
                                                       .device = store.job().shard_device});
  }
  store.on_gradient([this](Weight& weight) { on_gradient(weight); });
}

void DataParallel::on_gradient(Weight& weight) {
  if (!is_in_own_backward_ && weight.tensor().grad().defined()) {
    weight.set_has_new_gradient(true);
    if (ranks().size() > 1) {
      has_plain_gradients_ = true;
      weight.attachment<PlainBackward>().note();
    }
  }
  weight.sharded() != nullptr ? sharding_->on_gradient(*weight.sharded())
                              : reducer_.on_gradient(weight);
}

void DataParallel::settle_plain_gradients() {
  if (!has_plain_gradients_.exchange(false)) return;
  for (Weight* weight : store_.all()) weight->attachment<PlainBackward>().settle();
}

bool DataParallel::reduces_early() const { return sharding_ != nullptr && sharding_->stage() >= 2; }

void DataParallel::run_backward(const std::function<void()>& backward, bool reduces) {
  is_in_own_backward_ = true;
  const auto leave = c10::make_scope_exit([&] { is_in_own_backward_ = false; });
  sharding_ != nullptr ? sharding_->run_backward(backward, reduces) : backward();
}

void DataParallel::accumulate_gradients(const std::function<void()>& backward, bool may_send) {
  const bool reduces = may_send && reduces_early();
  if (reduces && replica_reducer_) sharding_->group().replicas_gradients_differ = true;
  run_backward(backward, reduces);
}

void DataParallel::reduce_gradients(const std::function<void()>& backward, double loss_scale) {
  if (reduces_nothing()) {
    run_backward(backward, /*reduces=*/true);
    for (Weight* weight : store_.all()) weight->set_has_new_gradient(false);
    return;
  }
  const auto weights_if = [&](bool is_sharded) {
    WeightList weights = store_.all();
    std::erase_if(weights,
                  [&](const Weight* one) { return one->layout().is_sharded != is_sharded; });
    return weights;
  };
  reducer_.begin(weights_if(/*is_sharded=*/false), loss_scale);
  try {
    run_backward(backward, /*reduces=*/true);
  } catch (...) {
    reducer_.abandon();
    for (Weight* weight : store_.all()) abandoned_.push_back(weight->shared_from_this());
    throw;
  }
  reducer_.finish();
  abandoned_.clear();
  if (sharding_ == nullptr) return;
  const WeightList sharded = weights_if(/*is_sharded=*/true);
  if (replica_reducer_) {
    replica_reducer_->begin(sharded, loss_scale);
    replica_reducer_->finish();
    sharding_->group().replicas_gradients_differ = false;
  }
  for (Weight* weight : sharded) weight->set_has_new_gradient(false);
}

void DataParallel::drop_gradients() {
  reducer_.settle();
  abandoned_.clear();
  if (sharding_ != nullptr) sharding_->group().gatherer.evict_all();
  for (Weight* weight : store_.all()) weight->drop_gradient();
}

bool DataParallel::has_local_gradients() {
  return std::ranges::any_of(store_.all(), [&](Weight* weight) {
    if (weight->sharded() != nullptr) return weight->sharded()->has_unreduced_gradient();
    // One process has no slots to compare with.
    return reduces_nothing() ? weight->has_new_gradient() && weight->tensor().grad().defined()
                             : BucketSlot::of(*weight).has_local_gradient();
  });
}

void DataParallel::distrust_gradients() {
  for (Weight* weight : store_.all()) weight->set_has_new_gradient(true);
}

void DataParallel::average_weights(const WeightList& weights) const {
  std::vector<at::Tensor> trainable;
  for (const Weight* weight : weights) {
    if (weight->tensor().requires_grad()) trainable.push_back(weight->tensor());
  }
  groups_.gradient->require_same(
      fmt::format("the averaging of weights, {} tensors", trainable.size()),
      "Train the same weights on all ranks.");
  std::vector<at::Tensor> values(trainable.size());
  std::ranges::transform(trainable, values.begin(), untracked);
  average_in_place(*groups_.gradient, values);
  std::ranges::for_each(trainable, bump_version);
}

}  // namespace accel::detail
