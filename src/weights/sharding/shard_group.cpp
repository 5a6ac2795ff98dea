#include "weights/sharding/shard_group.hpp"

#include "base/report.hpp"
#include "device/gpus.hpp"
#include "torch_internals/interception.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {

at::Tensor ShardGroup::allocate_like(const at::Tensor& part) const {
  if (shard_device == device) return at::empty_like(part);
  return place_in(host_memory_for(device, static_cast<int64_t>(part.nbytes())), part);
}

at::Tensor ShardGroup::make_shard(const at::Tensor& part) const {
  return allocate_like(part).copy_(part);
}

void ShardGroup::finish_writing(std::string_view call) {
  gatherer.evict_all();
  groups.gradient->require_same(fmt::format("the end of {}", call));
}

GatherOnUse::GatherOnUse(const std::shared_ptr<ShardGroup>& group, std::shared_ptr<Unit> unit,
                         Layout layout, std::string subject)
    : StorageGuard(fmt::format("the {} is sharded, so its memory cannot be reached directly. Use "
                               "clone(), get_state_dict() or summon_full_params().",
                               subject)),
      group_(group),
      unit_(std::move(unit)),
      member_(unit_->members.size() - 1),
      layout_(std::move(layout)),
      subject_(std::move(subject)) {}

at::Tensor GatherOnUse::make_stand_in() {
  return make_tensor(layout_.slice_sizes(), layout_.strides,
                     at::dtype(member().dtype).device(lock_group()->device));
}

// Overwriting all elements needs no gather.
bool GatherOnUse::intercept(Operation& operation) {
  const bool rebinds = operation.name() == "aten::set_";
  if (!rebinds && operation.name() != "aten::copy_") return false;
  const auto arguments = operation.arguments();
  const at::Tensor target = arguments[0].toTensor();
  const bool has_source = arguments.size() == (rebinds ? 2 : 3) && arguments[1].isTensor();
  const at::Tensor source = has_source ? arguments[1].toTensor() : at::Tensor();
  const auto sizes = layout_.slice_sizes();
  const bool overwrites = guard_of(target).get() == this && has_source && source.sizes() == sizes &&
                          target.sizes() == sizes && target.strides() == layout_.strides;
  if (rebinds && !overwrites)
    fail("set_() would take the sharded {} apart. Use copy_().", subject_);
  const bool records = at::GradMode::is_enabled() && overwrites &&
                       (target.requires_grad() || source.requires_grad());
  if (!overwrites || (records && !rebinds)) return false;

  const auto group = lock_group();
  const auto options = at::dtype(layout_.dtype).device(group->shard_device);
  const auto all = at::empty_strided(sizes, layout_.strides, options).copy_(untracked(source));
  const std::scoped_lock lock(group->exchange.mutex());
  keep(*group, layout_.flatten(all));
  bump_version(target);
  operation.answer(target);
  return true;
}

// The storage points at the gathered values only during an operation. A raw pointer could outlive
// the buffer, or carry a write that nobody sees.
void GatherOnUse::open(bool writes) {
  auto group = lock_group();
  std::unique_lock lock(group->exchange.mutex());
  group->gatherer.acquire(unit_, writes);
  ++unit_->pins;
  if (depth_++ == 0) {
    point_at(static_cast<std::byte*>(unit_->buffer.data_ptr()) +
             unit_->members[member_].bytes.begin);
    open_group_ = std::move(group);
  }
  lock.release();
}

void GatherOnUse::close(bool may_have_written) noexcept {
  const auto group = --depth_ == 0 ? std::move(open_group_) : open_group_;
  const std::scoped_lock lock(std::adopt_lock, group->exchange.mutex());
  if (depth_ == 0) point_at(nullptr);
  // A write may have failed, been refused, or gone to another unit's copy of one of the members.
  unit_->is_spoiled = unit_->is_spoiled || may_have_written;
  if (--unit_->pins == 0 && std::exchange(unit_->is_spoiled, false)) group->gatherer.evict(*unit_);
}

std::shared_ptr<ShardGroup> GatherOnUse::lock_group() const {
  auto group = group_.lock();
  if (!group) {
    fail(
        "the {} is sharded, and the Accelerator that could gather it is gone. Call "
        "get_state_dict() before that is destroyed.",
        subject_);
  }
  return group;
}

// Each rank keeps only its part of what it wrote, so writes that differ would be mixed.
void GatherOnUse::keep(ShardGroup& group, const at::Tensor& all) const {
  const std::string write = "a write to the sharded " + subject_;
  const bool is_own = differs_by_replica(group);
  if (is_own) group.groups.gradient->require_same(write);
  Communicator& writers = is_own ? group.exchange.ranks() : *group.groups.gradient;
  writers.require_same(
      fmt::format("{}, with the digest {:016x}", write, digest(all)),
      "Write the same values on all ranks, or edit it inside summon_full_params(). To add to a "
      "gradient, call accelerator.backward().");
  const Range own = layout_.local_elements();
  store(all.narrow(0, own.begin, own.size()), all);
  group.finish_writing("a write to a sharded tensor");
}

}  // namespace accel::detail
