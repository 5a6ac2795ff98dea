#include "weights/weight_store.hpp"

#include <ATen/Functions.h>

#include <unordered_set>

#include "base/report.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"
#include "weights/quantized.hpp"

namespace accel::detail {

WeightStore::WeightStore(Job job, const std::optional<Sharding::Settings>& sharding)
    : job_(std::move(job)) {
  if (sharding) sharding_ = std::make_unique<Sharding>(job_, *sharding);
  if (job_.groups.pipeline->size() > 1) tied_stages_[{}] = job_.groups.pipeline;
}

WeightStore::~WeightStore() {
  for (const auto& known : weights_) {
    const auto weight = known.lock();
    if (!weight) continue;
    weight->hook_.reset();
    weight->low_precision_.reset();
    weight->sharded_.reset();
  }
}

Weight* WeightStore::find(const at::Tensor& tensor) const {
  const auto found = by_identity_.find(identity(tensor));
  return found != by_identity_.end() ? found->second.lock().get() : nullptr;
}

WeightList WeightStore::all() {
  const auto is_gone = [](const auto& weight) { return weight.expired(); };
  if (std::erase_if(weights_, is_gone) > 0)
    std::erase_if(by_identity_, [&](const auto& entry) { return is_gone(entry.second); });
  WeightList here;
  here.reserve(weights_.size());
  for (const auto& known : weights_) {
    if (auto* const weight = known.lock().get(); weight->layout().is_here()) here.push_back(weight);
  }
  return here;
}

WeightList WeightStore::find_all(std::span<const at::Tensor> tensors) {
  std::unordered_set<void*> chosen;
  for (const at::Tensor& tensor : tensors) chosen.insert(identity(tensor));
  WeightList found = all();
  std::erase_if(found,
                [&](const Weight* weight) { return !chosen.contains(identity(weight->tensor())); });
  return found;
}

Layout WeightStore::layout_of(const at::Tensor& tensor) const {
  const Weight* weight = find(tensor);
  const bool is_partial =
      weight != nullptr && !weight->is_summoned() && weight->layout().is_partial();
  return is_partial ? weight->layout() : Layout(tensor, job_.state.mesh);
}

at::Tensor WeightStore::local_values(const at::Tensor& tensor) const {
  const Weight* weight = find(tensor);
  if (weight == nullptr || weight->is_summoned()) return tensor.detach();
  if (!weight->layout().is_here()) return at::empty({0}, weight->layout().dtype);
  if (weight->is_quantized()) return tensor.detach().clone();
  return weight->sharded() != nullptr ? untracked(weight->sharded()->current()) : tensor.detach();
}

std::shared_ptr<Weight> WeightStore::add(Weight::Origin origin, const at::Tensor& tensor) {
  ++added_;
  if (Weight* known = find(tensor)) {
    known->origin_ = std::move(origin);
    return known->shared_from_this();
  }
  auto weight = std::make_shared<Weight>(std::move(origin), tensor, job_.state.mesh);
  weight->hook_ = std::make_unique<GradientHook>(tensor, [this, &own = *weight] {
    if (own.is_quantized()) {
      fail(
          "{} cannot be trained, since it was frozen in prepare() and quantize_frozen has stored "
          "it in few bits",
          own.name());
    }
    own.mark_as_trained();
    if (diversion_) return diversion_(own);
    for (const auto& listener : listeners_) listener(own);
  });
  by_identity_[identity(tensor)] = weights_.emplace_back(weight);
  return weight;
}

void WeightStore::keep_slice(Weight& weight, Layout layout) {
  if (layout.stages.size() > 1 && !tied_stages_.contains(layout.stages)) {
    auto ranks = job_.groups.pipeline->split(layout.is_here() ? 1 : 0);
    tied_stages_[layout.stages] = layout.is_here() ? std::move(ranks) : nullptr;
  }
  const at::Tensor& tensor = weight.tensor();
  if (!layout.is_here()) {
    const auto absent = std::make_shared<StorageGuard>(
        fmt::format("the weight {} is on another stage of the pipeline. Run the model with "
                    "pipeline_step(), and reach its weights inside summon_full_params().",
                    weight.name()));
    replace_data(tensor, absent->make_tensor(layout.sizes, layout.strides, tensor.options()));
    weight.is_quantized_ = false;
  } else if (weight.is_quantized_ && layout.cut) {
    keep_quantized_slice(tensor, layout);
  } else if (layout.cut || !is_dense(tensor)) {
    replace_data(tensor, layout.slice_of(tensor));
  }
  if (layout.cut || !layout.is_here()) {
    tensor.mutable_grad().reset();
    weight.low_precision_.reset();
  }
  weight.layout_ = std::move(layout);
}

void WeightStore::keep_shards(std::span<const Sharding::UnitPlan> units,
                              const ModelTensors& model) {
  for (const auto& unit : units) {
    for (const auto& [weight, is_low_precision] : unit.members) {
      if (!weight->layout().is_model_parallel()) weight->layout_ = layout_of(weight->tensor());
      weight->layout_.is_sharded = true;
    }
  }
  sharding_->shard(units, model, [](Weight& weight, std::shared_ptr<ShardedWeight> sharded) {
    weight.sharded_ = std::move(sharded);
  });
}

void WeightStore::quantize(Weight& weight, Quantization kind, bool is_transposed) {
  detail::quantize(weight.tensor(), kind, is_transposed);
  weight.is_quantized_ = true;
}

void WeightStore::use_low_precision(Weight& weight, at::ScalarType dtype,
                                    LowPrecisionForm::Readers readers) {
  if (weight.sharded_ || weight.low_precision_ || !weight.layout().is_here()) return;
  weight.low_precision_ = std::make_unique<LowPrecisionForm>(
      weight.tensor(), dtype, readers,
      weight.is_quantized_ ? quantized_as(weight.tensor(), dtype) : at::Tensor());
}

at::Tensor WeightStore::gather(const Layout& layout, const at::Tensor& local) const {
  if (!layout.is_partial()) return local.clone();
  const auto options = at::dtype(layout.dtype).device(job_.state.device);
  auto whole = at::empty_strided(layout.sizes, layout.strides, options);
  at::Tensor own = at::empty({0}, options);
  if (layout.is_here()) own = layout.is_sharded ? untracked(local) : layout.flatten(local);
  gather_whole(job_.groups, layout, own, flat_memory(whole, {.end = whole.numel()}),
               job_.state.device);
  return whole;
}

void WeightStore::publish(std::span<Weight* const> updated, std::string_view call,
                          bool have_compared) const {
  if (sharding_) sharding_->publish(updated, call, have_compared);
}

int64_t WeightStore::fingerprint_copies(std::span<Weight* const> updated) {
  uint64_t hash = 0;
  for (const Weight* weight : updated) {
    const ShardedWeight* sharded = weight->sharded();
    if (sharded != nullptr && sharded->full_copy().defined()) hash = mix_seed(hash, sharded->id());
  }
  return static_cast<int64_t>(hash);
}

void WeightStore::require_none_summoned(std::string_view call) {
  if (std::ranges::any_of(all(), &Weight::is_summoned))
    fail("{} cannot run inside summon_full_params(). Train outside it.", call);
}

void WeightStore::on_gradient(std::function<void(Weight&)> listener) {
  listeners_.insert(listeners_.begin(), std::move(listener));
}

}  // namespace accel::detail
