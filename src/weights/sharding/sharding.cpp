#include "weights/sharding/sharding.hpp"

#include <c10/util/ScopeExit.h>

#include <unordered_map>

#include "base/machine.hpp"
#include "base/report.hpp"
#include "comm/operations.hpp"
#include "torch_internals/allocator.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"
#include "weights/device_move.hpp"

namespace accel::detail {
namespace {

// The memory that weights had before they were sharded. A view of it would silently go stale.
class FormerMemory {
 public:
  void add(const Weight& weight) {
    former_.emplace_back(weight.tensor().storage().getWeakStorageImpl(), weight.name());
  }

  void revoke_unless_in(const ModelTensors& model) const {
    std::unordered_set<const void*> in_use;
    for (const auto& list : {model.parameters, model.buffers()}) {
      for (const auto& [name, tensor] : list) in_use.insert(storage_identity(tensor));
    }
    for (const auto& [storage, name] : former_) {
      if (in_use.contains(storage.lock().get())) continue;
      revoke(storage,
             fmt::format("this tensor shared the memory of {}, which has since been "
                         "sharded. Clone it before prepare(), or take the view afterwards.",
                         name));
    }
  }

 private:
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, std::string>> former_;
};

// Tells each unit that a forward gathers which ones lie around it.
void nest_units(std::span<const Sharding::UnitPlan> plan,
                std::span<const ShardedWeight::Keeping> units) {
  const auto usual = [&](size_t index) -> Unit& {
    return units[index].mixed ? *units[index].mixed : *units[index].home;
  };
  for (size_t index = 0; index < units.size(); ++index) {
    for (const size_t outer : plan[index].enclosing)
      usual(index).enclosing.push_back(usual(outer).id);
  }
}

}  // namespace

Sharding::Sharding(const Job& job, Settings settings)
    : settings_(std::move(settings)),
      world_(job.world),
      group_(std::make_shared<ShardGroup>(job, settings_.overlap, settings_.prefetch,
                                          [this](auto ids) { serve_reduction(ids); })) {
  for (const auto& ranks : {world_, group_->groups.gradient}) {
    ranks->before_each_operation([this] {
      const std::scoped_lock lock(group_->exchange.mutex());
      group_->exchange.wait_at_collective();
    });
  }
}

Sharding::~Sharding() {
  for (const auto& ranks : {world_, group_->groups.gradient}) ranks->before_each_operation(nullptr);
}

void Sharding::shard(std::span<const UnitPlan> plan, const ModelTensors& model,
                     c10::function_ref<void(Weight&, std::shared_ptr<ShardedWeight>)> keep) {
  std::vector<ShardedWeight::Keeping> units;
  for (const UnitPlan& planned : plan) units.push_back(make_units(planned));
  if (stage() == 3) nest_units(plan, units);

  FormerMemory former;
  DeviceMove to_device(group_->device);
  const ReuseFreedMemory reuse;
  for (size_t index = 0; index < units.size(); ++index) {
    for (const auto& [weight, is_low_precision] : plan[index].members) {
      make_plain(weight->tensor());
      former.add(*weight);
      to_device(weight->tensor());
      copy_from_rank(*group_->groups.gradient, 0, {weight->tensor()});
      auto keeping = stage() == 3 || is_low_precision ? units[index] : ShardedWeight::Keeping();
      if (is_low_precision) keeping.low_precision = settings_.low_precision;
      auto sharded = std::make_shared<ShardedWeight>(*weight, weights_made_++, group_, keeping);
      weights_[sharded->id()] = sharded;
      keep(*weight, std::move(sharded));
    }
  }
  former.revoke_unless_in(model);
  return_free_memory();
  group_->finish_writing("prepare(model)");
}

ShardedWeight::Keeping Sharding::make_units(const UnitPlan& plan) {
  std::vector<at::Tensor> gathered;
  bool is_mixed = false;
  for (const auto& [weight, is_low_precision] : plan.members) {
    if (stage() == 3 || is_low_precision) gathered.push_back(weight->tensor());
    is_mixed = is_mixed || (stage() == 3 && is_low_precision);
  }
  if (gathered.empty()) return {};
  const auto home = group_->gatherer.make_unit();
  Communicator& ranks = group_->exchange.ranks();
  if (ranks.host_group() != nullptr && !ranks.spans_hosts())
    home->share_memory(*ranks.host_group(), gathered);
  return {.home = home,
          .mixed = is_mixed ? group_->gatherer.make_unit() : nullptr,
          .readers = settings_.readers};
}

void Sharding::for_each_weight(c10::function_ref<void(ShardedWeight&)> visit) {
  std::erase_if(weights_, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [id, weight] : weights_) visit(*weight.lock());
}

// A summoned weight's data, and perhaps its gradient, are other tensors for now.
void Sharding::hide_placeholders() {
  if (hidden_depth_ > 0) {
    ++hidden_depth_;
    return;
  }
  for_each_weight([](ShardedWeight& sharded) {
    if (sharded.weight().is_summoned()) return;
    sharded.require_same_kind();
    sharded.gradient().copy_foreign_placeholder();
  });
  for_each_weight([](ShardedWeight& sharded) {
    if (!sharded.weight().is_summoned()) sharded.gradient().hide();
  });
  hidden_depth_ = 1;
}

void Sharding::show_placeholders() {
  if (--hidden_depth_ > 0) return;
  for_each_weight([](ShardedWeight& sharded) {
    if (!sharded.weight().is_summoned()) sharded.gradient().show();
  });
}

void Sharding::run_backward(const std::function<void()>& backward, bool reduces) {
  const ReuseFreedMemory reuse;
  reduces_ = reduces;
  group_->gatherer.set_in_backward(true);
  const auto leave = c10::make_scope_exit([&] {
    reduces_ = false;
    pending_.clear();
    pending_bytes_ = 0;
    group_->gatherer.set_in_backward(false);
    group_->gatherer.evict_all();
  });
  backward();
  if (!reduces && stage() < 3) return;
  const std::scoped_lock lock(group_->exchange.mutex());
  if (reduces) {
    pending_.clear();
    for_each_weight([&](const ShardedWeight& weight) { pending_.push_back(weight.id()); });
    reduce_pending();
  }
  group_->exchange.wait_after_backward();
}

void Sharding::on_gradient(const ShardedWeight& weight) {
  const std::scoped_lock lock(group_->exchange.mutex());
  group_->gatherer.on_gradient();
  if (!reduces_) return;
  pending_.push_back(weight.id());
  pending_bytes_ += static_cast<int64_t>(weight.weight().tensor().nbytes());
  if (pending_bytes_ >= settings_.bucket_bytes) reduce_pending();
}

void Sharding::reduce_pending() {
  pending_bytes_ = 0;
  // Another rank may have asked for some of them already.
  std::erase_if(pending_, [&](int64_t id) {
    const auto weight = weights_[id].lock();
    return !weight || !weight->has_unreduced_gradient();
  });
  group_->exchange.request_reduction(std::exchange(pending_, {}));
}

void Sharding::serve_reduction(std::span<const int64_t> ids) {
  hide_placeholders();
  const auto show = c10::make_scope_exit([&] { show_placeholders(); });
  std::vector<PartedTensor> tensors;
  for (const int64_t id : ids) {
    const auto weight = weights_[id].lock();
    if (!weight) {
      fail("another rank has a gradient for a sharded model whose handles this rank has dropped");
    }
    tensors.push_back(weight->start_reduction(settings_.bucket_memory(weight->weight())));
  }
  group_->exchange.transfer([tensors = std::move(tensors), device = group_->device](
                                Communicator& ranks) { reduce_parts(ranks, tensors, device); });
}

void Sharding::publish(std::span<Weight* const> weights, std::string_view call) {
  const std::scoped_lock lock(group_->exchange.mutex());
  std::vector<PartedTensor> tensors;
  std::vector<const Weight*> owners;
  for (const Weight* weight : weights) {
    if (weight->sharded() == nullptr) continue;
    bump_version(weight->tensor());
    const at::Tensor& copy = weight->sharded()->full_copy();
    if (!copy.defined()) continue;
    owners.push_back(weight);
    tensors.push_back({.elements = copy.numel(),
                       .dtype = copy.scalar_type(),
                       .part = untracked(weight->local()),
                       .whole = weight->layout().flatten(copy)});
  }
  group_->finish_writing(fmt::format("{}, with {} unsharded copies", call, tensors.size()));
  gather_parts(group_->exchange.ranks(), tensors, group_->device);
  for (size_t index = 0; index < owners.size(); ++index) {
    // set_data() may have given it other strides, so that it was gathered into a copy.
    const at::Tensor copy = untracked(owners[index]->sharded()->full_copy());
    if (!tensors[index].whole.is_alias_of(copy))
      copy.copy_(tensors[index].whole.as_strided(copy.sizes(), owners[index]->layout().strides));
  }
}

}  // namespace accel::detail
