#include "parallel/data/data_parallel.hpp"

#include <algorithm>

#include "base/report.hpp"
#include "comm/operations.hpp"
#include "kernels/kernel.hpp"
#include "parallel/data/plain_backward.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

class PlacesInBuckets final : public GradientPlaces {
 public:
  PlacesInBuckets(WeightStore& store, GradientReducer& reducer)
      : store_(store), reducer_(reducer) {}

  at::Tensor lend(const at::Tensor& leaf) override {
    Weight* weight = store_.find(leaf);
    return weight != nullptr && weight->sharded() == nullptr ? reducer_.lend_place(*weight)
                                                             : at::Tensor();
  }

 private:
  WeightStore& store_;
  GradientReducer& reducer_;
};

}  // namespace

DataParallel::DataParallel(WeightStore& store, GradientReducer::Settings settings,
                           GradientReducer::Settings for_shards)
    : store_(store),
      groups_(store.job().groups),
      sharding_(store.sharding()),
      reducer_(groups_.gradient, settings) {
  if (groups_.replicate && groups_.replicate->size() > 1)
    replica_reducer_.emplace(groups_.replicate, for_shards);
  if (sharding_ != nullptr) sharding_->reducer().set_listener(this);
  store.on_gradient([this](Weight& weight) { on_gradient(weight); });
}

at::Tensor DataParallel::before_reduction(Weight& weight) {
  return replica_reducer_ ? GradientReducer::before_write(weight) : at::Tensor();
}

void DataParallel::after_reduction(Weight& weight) {
  if (replica_reducer_) replica_reducer_->after_write(weight);
}

// Other replicas may have started a bucket, and a rank must not wait for them before it has too.
void DataParallel::on_reductions_finished() {
  if (replica_reducer_ && !is_in_own_backward_) replica_reducer_->start_queued();
}

void DataParallel::stop_overlapping() {
  reducer_.stop_overlapping();
  if (replica_reducer_) replica_reducer_->stop_overlapping();
}

Vote DataParallel::meet_for_backward(std::string_view operation, std::string_view remedy,
                                     Vote own) {
  own.next = sends_ ? StepPart::ReducingBackward : StepPart::Backward;
  const Vote all = ranks().require_same(operation, remedy, own);
  has_met_ = true;
  if (replica_reducer_) replica_reducer_->settle();
  return all;
}

void DataParallel::meet_if_sharded() {
  if (sends_ && sharding_ != nullptr && !has_met_) meet_for_backward("backward()");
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
  has_met_ = false;
  is_in_own_backward_ = true;
  const auto leave = c10::make_scope_exit([&] { is_in_own_backward_ = false; });
  PlacesInBuckets places(store_, reducer_);  // NOLINT(*-const-correctness): kernels change it.
  sharding_ != nullptr ? sharding_->run_backward(backward, reduces) : backward();
}

void DataParallel::accumulate_gradients(const std::function<void()>& backward, bool may_send) {
  const bool reduces = may_send && reduces_early();
  if (reduces && replica_reducer_) sharding_->group().replicas_gradients_differ = true;
  run_backward(backward, reduces);
  if (sharding_ == nullptr || (!reduces && sharding_->stage() < 3)) return;
  sharding_->wait_after_backward();
  require_reduced_shards();
}

void DataParallel::require_reduced_shards() {
  const std::exception_ptr error = sharding_->reducer().take_error();
  if (!error) return;
  drop_gradients();
  std::rethrow_exception(error);
}

bool DataParallel::reduce_gradients(const std::function<void()>& backward, double loss_scale,
                                    c10::function_ref<int64_t()> fingerprint) {
  if (reduces_nothing()) {
    run_backward(backward, /*reduces=*/true);
    for (Weight* weight : store_.all()) weight->set_has_new_gradient(false);
    return false;
  }
  const auto weights_if = [&](bool is_sharded) {
    WeightList weights = store_.all();
    std::erase_if(weights,
                  [&](const Weight* one) { return one->layout().is_sharded != is_sharded; });
    return weights;
  };
  const WeightList sharded = weights_if(/*is_sharded=*/true);
  sends_ = true;
  if (!has_met_ && (reducer_.overlaps() || (replica_reducer_ && replica_reducer_->overlaps())))
    meet_for_backward("backward()");
  reducer_.begin(weights_if(/*is_sharded=*/false), loss_scale);
  if (replica_reducer_) replica_reducer_->begin(sharded, loss_scale);
  try {
    run_backward(backward, /*reduces=*/true);
  } catch (...) {
    // The replicas' buckets go on as this rank serves the other shards' reductions.
    reducer_.start_queued();
    for (Weight* weight : store_.all()) abandoned_.push_back(weight->shared_from_this());
    throw;
  }
  const bool is_same = reducer_.finish(fingerprint());
  abandoned_.clear();
  if (sharding_ == nullptr) return is_same;
  if (replica_reducer_) {
    replica_reducer_->finish();
    sharding_->group().replicas_gradients_differ = false;
  }
  for (Weight* weight : sharded) weight->set_has_new_gradient(false);
  require_reduced_shards();
  return is_same;
}

void DataParallel::drop_gradients() {
  reducer_.settle();
  if (replica_reducer_) replica_reducer_->settle();
  abandoned_.clear();
  if (sharding_ != nullptr) {
    sharding_->group().gatherer.evict_all();
    static_cast<void>(sharding_->reducer().take_error());
  }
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
