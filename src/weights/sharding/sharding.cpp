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
                                          make_handlers())),
      reducer_(*group_, weights_) {
  for (const auto& ranks : {world_, group_->groups.gradient}) {
    ranks->meet_through([this, &all = *ranks](Vote own) {
      const std::scoped_lock lock(group_->exchange.mutex());
      const Vote of_group = group_->exchange.meet(own);
      group_->gatherer.release_kept();
      return all.size() == group_->groups.shard->size() ? of_group : all.tally(own);
    });
  }
}

Sharding::~Sharding() {
  for (const auto& ranks : {world_, group_->groups.gradient}) ranks->meet_through(nullptr);
}

ShardExchange::Handlers Sharding::make_handlers() {
  const auto hidden = [this] {
    hide_placeholders();
    return c10::make_scope_exit([this] { show_placeholders(); });
  };
  return {.gather = [this](int64_t unit) { group_->gatherer.serve(unit); },
          .reduce =
              [=, this](std::span<const int64_t> ids, bool is_scheduled) {
                const auto scope = hidden();
                return reducer_.serve(ids, is_scheduled);
              },
          .check_reductions =
              [=, this](bool some_lacked) {
                if (!some_lacked) return reducer_.check_scheduled(false);
                const auto scope = hidden();
                reducer_.check_scheduled(true);
              },
          .on_rest = [this] { reducer_.note_rest(); },
          .hold = [this](const Transfer& transfer) -> std::shared_ptr<void> {
            if (transfer.unit == Transfer::none) return reducer_.hold(transfer.weights);
            return group_->gatherer.hold(transfer.unit);
          }};
}

bool Sharding::sends_units() const {
  Communicator& ranks = *group_->groups.shard;
  return ranks.host_group() == nullptr || ranks.spans_hosts();
}

void Sharding::size_messages(std::span<const UnitPlan> plan) {
  // A larger unit travels in several messages, which bounds the memory for packing them.
  constexpr int64_t largest_message = int64_t{1} << 30;
  int64_t total = 0;
  int64_t reduced = 0;
  int64_t gathered = 0;
  for (const UnitPlan& unit : plan) {
    int64_t unit_reduced = 0;
    int64_t unit_gathered = 0;
    for (const auto& [weight, is_low_precision] : unit.members) {
      const int64_t bytes = ShardReducer::reduced_bytes(*weight);
      const Layout& layout = weight->layout();
      const auto width = static_cast<int64_t>(c10::elementSize(layout.dtype));
      total += bytes;
      unit_reduced += bytes;
      unit_gathered += layout.slice_elements() * (is_low_precision ? 2 : width);
      // One weight is never cut, and may be gathered alone in full precision.
      reduced = std::max({reduced, bytes, std::min(unit_reduced, largest_message)});
      gathered = std::max(
          {gathered, layout.slice_elements() * width, std::min(unit_gathered, largest_message)});
    }
  }
  batch_bytes_ = std::max(
      {batch_bytes_, std::min(total, settings_.batch_bytes(total)), sends_units() ? reduced : 0});
  reducer_.set_batch_bytes(batch_bytes_);
  group_->transfers.reserve(gathered, batch_bytes_);
}

void Sharding::shard(std::span<const UnitPlan> plan, const ModelTensors& model,
                     c10::function_ref<void(Weight&, std::shared_ptr<ShardedWeight>)> keep) {
  size_messages(plan);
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
  if (!sends_units()) home->share_memory(*group_->exchange.ranks().host_group(), gathered);
  group_->shares_memory = group_->shares_memory || !sends_units();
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
  group_->exchange.set_part(reduces ? StepPart::ReducingBackward : StepPart::Backward);
  const auto leave = c10::make_scope_exit([&] {
    reduces_ = false;
    reducer_.drop_batch();
    group_->exchange.set_part(StepPart::Forward);
    group_->gatherer.set_in_backward(false);
    group_->gatherer.evict_all();
  });
  backward();
  const std::scoped_lock lock(group_->exchange.mutex());
  if (reduces) reducer_.flush_all();
}

void Sharding::wait_after_backward() {
  const ReuseFreedMemory reuse;
  const std::scoped_lock lock(group_->exchange.mutex());
  group_->exchange.wait_after_backward();
}

void Sharding::on_gradient(const ShardedWeight& weight) {
  const std::scoped_lock lock(group_->exchange.mutex());
  group_->gatherer.on_gradient();
  if (reduces_) reducer_.add(weight);
}

void Sharding::publish(std::span<Weight* const> weights, std::string_view call,
                       bool have_compared) {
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
  // A rank sends its shards only once it has written them, but shared memory can be read at any
  // time.
  if (group_->shares_memory || !have_compared)
    group_->finish_writing(fmt::format("{}, with {} unsharded copies", call, tensors.size()));
  group_->gatherer.evict_all();
  if (tensors.empty()) return;
  group_->transfers.gather(tensors);
  group_->transfers.finish_all();
  for (size_t index = 0; index < owners.size(); ++index) {
    // set_data() may have given it other strides, so that it was gathered into a copy.
    const at::Tensor copy = untracked(owners[index]->sharded()->full_copy());
    if (!tensors[index].whole.is_alias_of(copy))
      copy.copy_(tensors[index].whole.as_strided(copy.sizes(), owners[index]->layout().strides));
  }
}

}  // namespace accel::detail
