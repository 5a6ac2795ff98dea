#include "weights/sharding/sharded_weight.hpp"

#include <ATen/Functions.h>

#include "base/report.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

class WeightGuard final : public GatherOnUse {
 public:
  /// Writes also reach `rounded`, if it is defined.
  WeightGuard(const std::shared_ptr<ShardGroup>& group, std::shared_ptr<Unit> unit,
              const Weight& weight, at::Tensor rounded)
      : GatherOnUse(group, std::move(unit), weight.layout(), "weight " + weight.name()),
        name_(weight.name()),
        rounded_(std::move(rounded)) {}

  void make_plain(const at::Tensor& leaf) override {
    const auto group = lock_group();
    group->groups.gradient->require_same("prepare(), of the sharded weight " + name_);
    const auto slice = at::empty_strided(leaf.sizes(), layout().strides, leaf.options());
    PartedTensor tensor = member();
    tensor.whole = layout().flatten(slice);
    gather_parts(*group->groups.shard, {&tensor, 1}, group->device);
    replace_data(leaf, slice);
  }

 private:
  void store(const at::Tensor& shard, const at::Tensor& all) const override {
    member().part.copy_(shard);
    if (rounded_.defined()) layout().flatten(rounded_).copy_(all);
  }

  std::string name_;
  at::Tensor rounded_;
};

}  // namespace

ShardedWeight::ShardedWeight(Weight& weight, int64_t id, const std::shared_ptr<ShardGroup>& group,
                             const Keeping& keeping)
    : weight_(weight), id_(id), group_(group), gradient_(weight, group) {
  const at::Tensor& tensor = weight.tensor();
  shard_ = weight.layout().shard_of(tensor);
  if (keeping.home) {
    keeping.home->add(weight.layout(), group->make_shard(shard_));
    shard_ = shard_in_unit_ = keeping.home->members.back().tensor.part;
    stand_in_ = make_stand_in(keeping);
    replace_data(tensor, stand_in_);
  } else if (group->shard_device != group->device) {
    shard_ = separate_shard_ = group->make_shard(shard_);
  }
  shard_ = untracked(shard_).requires_grad_(tensor.requires_grad());
}

at::Tensor ShardedWeight::make_stand_in(const Keeping& keeping) {
  const Layout& layout = weight_.layout();
  const auto gather_on_use = [&](const std::shared_ptr<Unit>& unit) {
    return std::make_shared<WeightGuard>(group_, unit, weight_, rounded_)->make_stand_in();
  };
  if (keeping.mixed)
    keeping.mixed->borrow(keeping.home, keeping.low_precision.value_or(layout.dtype));
  if (!keeping.low_precision) return gather_on_use(keeping.mixed ? keeping.mixed : keeping.home);

  const auto exact = group_->gatherer.make_unit();
  exact->borrow(keeping.home, layout.dtype);
  if (keeping.mixed) {
    exact->enclosing = keeping.mixed->enclosing;
    exact->enclosing.push_back(keeping.mixed->id);
  } else {
    rounded_ = untracked(weight_.tensor()).to(*keeping.low_precision);
  }
  auto stand_in = gather_on_use(exact);
  low_precision_.emplace(stand_in, *keeping.low_precision, keeping.readers,
                         keeping.mixed ? gather_on_use(keeping.mixed) : rounded_);
  return stand_in;
}

bool ShardedWeight::stays_whole() const {
  return !stand_in_.defined() || storage_identity(weight_.tensor()) != storage_identity(stand_in_);
}

void ShardedWeight::require_same_kind() const {
  const at::Tensor& tensor = weight_.tensor();
  const Layout& layout = weight_.layout();
  const bool has_usable_memory =
      stays_whole() ? !guard_of(tensor) : tensor.strides() == layout.strides;
  if (has_usable_memory && tensor.scalar_type() == layout.dtype &&
      tensor.sizes() == layout.slice_sizes() && tensor.device() == group_->device) {
    return;
  }
  fail(
      "the sharded weight {} has been given data of another shape, dtype or device, or a view of a "
      "sharded weight. Convert or tie a model before prepare(), and pass set_data() a clone().",
      weight_.name());
}

const at::Tensor& ShardedWeight::current() {
  require_same_kind();
  at::Tensor values = shard_in_unit_;
  if (stays_whole()) {
    values = weight_.layout().shard_of(weight_.tensor());
    if (group_->shard_device != group_->device || !values.is_alias_of(weight_.tensor())) {
      if (!separate_shard_.defined()) separate_shard_ = group_->make_shard(values);
      values = separate_shard_.copy_(values);
    }
  }
  if (!shard_.is_alias_of(values) || shard_.storage_offset() != values.storage_offset())
    replace_data(shard_, values);
  return shard_;
}

const at::Tensor& ShardedWeight::full_copy() const {
  return stays_whole() ? weight_.tensor() : rounded_;
}

void ShardedWeight::overwrite(const at::Tensor& slice) const {
  shard_in_unit_.copy_(weight_.layout().shard_of(slice));
  if (rounded_.defined()) rounded_.copy_(slice);
}

bool ShardedWeight::has_unreduced_gradient() const {
  const at::Tensor& gradient = weight_.tensor().grad();
  return gradient.defined() && !guard_of(gradient);
}

PartedTensor ShardedWeight::start_reduction(const at::Tensor& bucket_memory) {
  const Layout& layout = weight_.layout();
  PartedTensor tensor{
      .elements = layout.slice_elements(), .dtype = layout.dtype, .part = {}, .whole = {}};
  if (has_unreduced_gradient())
    tensor.whole =
        layout.flatten(std::exchange(weight_.tensor().mutable_grad(), {})).to(layout.dtype);
  at::Tensor& gradient = shard_.mutable_grad();
  tensor.accumulates = gradient.defined();
  if (!tensor.accumulates) {
    const auto allocate = [&] { return group_->allocate_like(untracked(shard_)); };
    if (bucket_memory.defined()) {
      gradient_memory_.reset();
    } else if (!gradient_memory_.defined()) {
      gradient_memory_ = allocate();
    }
    const at::Tensor& memory = bucket_memory.defined() ? bucket_memory : gradient_memory_;
    gradient = is_referenced_elsewhere(memory) ? allocate() : memory;
  }
  tensor.part = gradient;
  weight_.set_has_new_gradient(true);
  gradient_.note_reduction();
  return tensor;
}

}  // namespace accel::detail
