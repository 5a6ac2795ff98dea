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
  void add(const Parameter& parameter) {
    former_.emplace_back(parameter.original.storage().getWeakStorageImpl(), parameter.name);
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
void nest_units(const ShardPlan& plan, std::span<const ShardedWeight::Keeping> units) {
  const auto usual = [&](size_t index) -> Unit& {
    return units[index].mixed ? *units[index].mixed : *units[index].home;
  };
  for (size_t index = 0; index < units.size(); ++index) {
    for (const size_t outer : plan.units[index].enclosing)
      usual(index).enclosing.push_back(usual(outer).id);
  }
}

}  // namespace

ShardPlan plan_shards(UnitPlanner& planner, const ModelTensors& model,
                      const std::function<bool(const at::Tensor&)>& is_taken) {
  const auto aliased = find_aliased(model);
  std::unordered_map<void*, size_t> indices;
  std::vector<at::Tensor> weights;
  std::vector<WeightOutline> outlines;
  for (const auto& [name, weight] : model.parameters) {
    if (is_taken(weight) || aliased.contains(identity(weight))) continue;
    if (weight.numel() == 0 || !is_dense(weight)) continue;
    const auto [entry, is_new] = indices.try_emplace(identity(weight), weights.size());
    if (is_new) {
      weights.push_back(weight);
      outlines.push_back({.names = {}, .elements = weight.numel()});
    }
    outlines[entry->second].names.push_back(name);
  }
  ShardPlan plan;
  for (const PlannedUnit& unit : planner.plan(model.modules, outlines)) {
    plan.units.push_back({.weights = {}, .enclosing = unit.enclosing});
    for (const size_t index : unit.weights) plan.units.back().weights.push_back(weights[index]);
  }
  return plan;
}

Sharding::Sharding(const Job& job, c10::Device device, const Settings& settings)
    : settings_(settings),
      world_(job.world),
      group_(std::make_shared<ShardGroup>(
          job.data_ranks, job.shard_ranks, device, settings.shard_device, settings.overlap,
          settings.prefetch, [this](auto ids) { serve_reduction(ids); })) {
  for (const auto& ranks : {world_, group_->data_ranks}) {
    ranks->before_each_operation([this] {
      const std::scoped_lock lock(group_->exchange.mutex());
      group_->exchange.wait_at_collective();
    });
  }
}

Sharding::~Sharding() {
  for (const auto& ranks : {world_, group_->data_ranks}) ranks->before_each_operation(nullptr);
}

void Sharding::shard(Replica& replica, const ModelTensors& model, const ShardPlan& plan) {
  const auto lowerable =
      settings_.low_precision ? find_lowerable(model) : std::unordered_set<void*>();
  std::unordered_map<void*, std::unique_ptr<Parameter>*> places;
  for (auto& parameter : replica.parameters) places[identity(parameter->original)] = &parameter;
  const auto is_lowered = [&](const at::Tensor& weight) {
    return lowerable.contains(identity(weight));
  };
  const auto readers = settings_.amp_level == AmpLevel::O2 ? LowPrecisionForm::Readers::Most
                                                           : LowPrecisionForm::Readers::Autocast;
  const auto is_gathered = [&](const at::Tensor& weight) {
    return stage() == 3 || is_lowered(weight);
  };
  std::vector<ShardedWeight::Keeping> units;
  for (const auto& planned : plan.units) {
    std::vector<at::Tensor> gathered;
    std::ranges::copy_if(planned.weights, std::back_inserter(gathered), is_gathered);
    const bool is_mixed = stage() == 3 && std::ranges::any_of(gathered, is_lowered);
    units.push_back({.home = make_home(gathered),
                     .mixed = is_mixed ? group_->gatherer.make_unit() : nullptr,
                     .readers = readers});
  }
  if (stage() == 3) nest_units(plan, units);

  replica.shards = std::make_shared<Replica>();
  FormerMemory former;
  DeviceMove to_device(group_->device);
  const ReuseFreedMemory reuse;
  const auto tidy = c10::make_scope_exit([&] { std::erase(replica.parameters, nullptr); });
  for (size_t index = 0; index < units.size(); ++index) {
    for (const at::Tensor& weight : plan.units[index].weights) {
      make_plain(weight);
      auto& place = *places.at(identity(weight));
      Parameter& parameter = *place;
      former.add(parameter);
      to_device(weight);
      copy_from_rank(*group_->data_ranks, 0, {weight});
      auto keeping = is_gathered(weight) ? units[index] : ShardedWeight::Keeping();
      if (is_lowered(weight)) keeping.low_precision = settings_.low_precision;
      const auto sharded =
          std::make_shared<ShardedWeight>(parameter, weights_made_++, group_, keeping);
      weights_[sharded->id()] = parameter.sharded = sharded;
      parameter.hook.reset();
      parameter.hook =
          std::make_unique<GradientHook>(weight, [self = std::weak_ptr(self_), &parameter] {
            if (const auto alive = self.lock()) (*alive)->on_gradient(*parameter.sharded);
          });
      replica.shards->parameters.push_back(std::move(place));
    }
  }
  former.revoke_unless_in(model);
  return_free_memory();
  group_->finish_writing("prepare(model)");
}

std::shared_ptr<Unit> Sharding::make_home(std::span<const at::Tensor> weights) {
  if (weights.empty()) return nullptr;
  auto unit = group_->gatherer.make_unit();
  Communicator& ranks = group_->exchange.ranks();
  if (ranks.host_group() != nullptr && !ranks.spans_hosts()) {
    unit->share_memory(*ranks.host_group(), weights);
  }
  return unit;
}

void Sharding::for_each_weight(c10::function_ref<void(ShardedWeight&)> visit) {
  std::erase_if(weights_, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [id, weight] : weights_) visit(*weight.lock());
}

void Sharding::hide_placeholders() {
  if (hidden_depth_++ > 0) return;
  try {
    for_each_weight([](ShardedWeight& weight) { weight.hide_placeholder(); });
  } catch (...) {
    show_placeholders();
    throw;
  }
}

void Sharding::show_placeholders() {
  if (--hidden_depth_ == 0) for_each_weight([](auto& weight) { weight.show_placeholder(); });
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
  pending_bytes_ +=
      weight.layout().elements * static_cast<int64_t>(c10::elementSize(weight.layout().dtype));
  if (pending_bytes_ >= settings_.bucket_bytes) reduce_pending();
}

void Sharding::reduce_pending() {
  pending_bytes_ = 0;
  // Another rank may have asked for some of them already.
  std::erase_if(pending_, [&](int64_t id) {
    const auto weight = weights_[id].lock();
    return !weight || !weight->has_whole_gradient();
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
    tensors.push_back(weight->take_whole_gradient());
  }
  group_->exchange.transfer([tensors = std::move(tensors), device = group_->device](
                                Communicator& ranks) { reduce_parts(ranks, tensors, device); });
}

void Sharding::publish(std::span<Parameter* const> parameters, std::string_view call) {
  const std::scoped_lock lock(group_->exchange.mutex());
  std::vector<PartedTensor> tensors;
  for (const Parameter* parameter : parameters) {
    if (!parameter->sharded) continue;
    bump_version(parameter->original);
    if (auto copy = parameter->sharded->for_publishing()) tensors.push_back(*std::move(copy));
  }
  group_->finish_writing(call);
  gather_parts(group_->exchange.ranks(), tensors, group_->device);
}

}  // namespace accel::detail
