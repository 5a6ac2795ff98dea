#include "weights/sharding/shard_group.hpp"

#include "base/report.hpp"
#include "device/gpus.hpp"
#include "torch_internals/interception.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// The storage points at the gathered values only during an operation. A raw pointer could outlive
// the buffer, or carry a write that nobody sees.
class WeightGuard final : public StorageGuard {
 public:
  WeightGuard(const std::shared_ptr<ShardGroup>& group, std::shared_ptr<Unit> unit, size_t member,
              ShardLayout layout, at::Tensor rounded)
      : StorageGuard(fmt::format("the weight {} is sharded, so its memory cannot be reached "
                                 "directly. Use get_state_dict() or summon_full_params().",
                                 layout.name)),
        group_(group),
        unit_(std::move(unit)),
        member_(member),
        layout_(std::move(layout)),
        rounded_(std::move(rounded)) {}

  // Overwriting the whole weight needs no gather.
  bool intercept(Operation& operation) override {
    const bool rebinds = operation.name() == "aten::set_";
    if (!rebinds && operation.name() != "aten::copy_") return false;
    const auto arguments = operation.arguments();
    const at::Tensor target = arguments[0].toTensor();
    const bool has_source = arguments.size() == (rebinds ? 2 : 3) && arguments[1].isTensor();
    const at::Tensor source = has_source ? arguments[1].toTensor() : at::Tensor();
    const bool is_own = guard_of(target).get() == this;
    const bool overwrites = is_own && has_source && source.sizes() == layout_.sizes &&
                            target.sizes() == layout_.sizes && target.strides() == layout_.strides;
    if (rebinds && !overwrites) {
      fail("set_() would take the sharded weight {} apart. Use copy_().", layout_.name);
    }
    const bool records = at::GradMode::is_enabled() && overwrites &&
                         (target.requires_grad() || source.requires_grad());
    if (!overwrites || (records && !rebinds)) return false;

    const auto whole = layout_.make_whole(shard().device()).copy_(untracked(source));
    const auto group = lock_group();
    const std::scoped_lock lock(group->exchange.mutex());
    keep(*group, layout_.flatten(whole));
    bump_version(target);
    operation.answer(target);
    return true;
  }

  void open(bool writes) override {
    auto group = lock_group();
    std::unique_lock lock(group->exchange.mutex());
    group->gatherer.acquire(unit_, writes);
    ++unit_->pins;
    if (depth_++ == 0) {
      point_at(unit_->buffer.data_ptr<uint8_t>() + unit_->members[member_].bytes.begin);
      open_group_ = std::move(group);
    }
    lock.release();
  }

  void keep_writes() override { keep(*open_group_, unit_->whole(member_)); }

  void close(bool may_have_written) noexcept override {
    const auto group = --depth_ == 0 ? std::move(open_group_) : open_group_;
    const std::scoped_lock lock(std::adopt_lock, group->exchange.mutex());
    if (depth_ == 0) point_at(nullptr);
    // A write may have failed, been refused, or gone to another unit's copy of one of the members.
    unit_->is_spoiled = unit_->is_spoiled || may_have_written;
    if (--unit_->pins == 0 && std::exchange(unit_->is_spoiled, false)) {
      group->gatherer.evict(*unit_);
    }
  }

  void make_plain(const at::Tensor& leaf) override {
    const auto group = lock_group();
    group->data_ranks->require_same("prepare(), of the sharded weight " + layout_.name);
    replace_data(leaf, group->gather_whole(layout_, shard()));
  }

 private:
  [[nodiscard]] const at::Tensor& shard() const { return unit_->members[member_].tensor.part; }

  [[nodiscard]] std::shared_ptr<ShardGroup> lock_group() const {
    auto group = group_.lock();
    if (!group) {
      fail(
          "the weight {} is sharded, and the Accelerator that could gather it is gone. Call "
          "get_state_dict() before that is destroyed.",
          layout_.name);
    }
    return group;
  }

  // Each rank keeps only its part of what it wrote, so writes that differ would be mixed.
  void keep(ShardGroup& group, const at::Tensor& whole) const {
    group.data_ranks->require_same(
        fmt::format("a write to the sharded weight {}, with the digest {:016x}", layout_.name,
                    digest(whole)),
        "Write the same values on all ranks, or edit it inside summon_full_params().");
    shard().copy_(whole.narrow(0, layout_.part.begin, layout_.part.size()));
    if (rounded_.defined()) layout_.flatten(rounded_).copy_(whole);
    group.finish_writing("a write to a sharded weight");
  }

  std::weak_ptr<ShardGroup> group_;
  std::shared_ptr<Unit> unit_;
  size_t member_;
  ShardLayout layout_;
  at::Tensor rounded_;
  std::shared_ptr<ShardGroup> open_group_;
  int depth_ = 0;
};

}  // namespace

at::Tensor ShardGroup::gather_whole(const ShardLayout& layout, const at::Tensor& shard) const {
  auto whole = layout.make_whole(device);
  const PartedTensor tensor{.elements = layout.elements,
                            .dtype = layout.dtype,
                            .part = untracked(shard),
                            .whole = layout.flatten(whole)};
  gather_parts(exchange.ranks(), {&tensor, 1}, device);
  return whole;
}

at::Tensor ShardGroup::make_shard(const at::Tensor& part) const {
  if (shard_device == device) return part.clone();
  return place_in(host_memory_for(device, static_cast<int64_t>(part.nbytes())), part).copy_(part);
}

void ShardGroup::finish_writing(std::string_view call) {
  gatherer.evict_all();
  data_ranks->require_same(fmt::format("the end of {}", call));
}

at::Tensor gather_on_use(const std::shared_ptr<ShardGroup>& group,
                         const std::shared_ptr<Unit>& unit, const ShardLayout& layout,
                         const at::Tensor& rounded) {
  const PartedTensor& tensor = unit->members.back().tensor;
  return std::make_shared<WeightGuard>(group, unit, unit->members.size() - 1, layout, rounded)
      ->make_tensor(layout.sizes, layout.strides, at::dtype(tensor.dtype).device(group->device));
}

}  // namespace accel::detail
