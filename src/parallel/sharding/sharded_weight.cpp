#include "parallel/sharding/sharded_weight.hpp"

#include <ATen/ops/empty_like.h>

#include "base/report.hpp"
#include "torch_internals/interception.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// Were the gradient simply undefined, LibTorch's clip_grad_norm_ would silently do nothing, and
// Module::zero_grad() would leave the shard's gradient to pile up.
class GradientGuard final : public StorageGuard {
 public:
  GradientGuard(const ShardLayout& layout, const at::Tensor& shard)
      : StorageGuard(fmt::format(
            "the gradient of {} is sharded. Use the Accelerator's backward() and clip_grad_norm_() "
            "and the prepared optimizer, or reach it inside summon_full_params().",
            layout.name)),
        elements_(layout.elements),
        shard_(shard.getIntrusivePtr()) {}

  bool intercept(Operation& operation) override {
    if (operation.name() != "aten::zero_") return false;
    const at::Tensor target = operation.arguments()[0].toTensor();
    if (target.numel() != elements_) return false;
    if (auto alive = shard_.lock()) {
      const at::Tensor shard(std::move(alive));
      if (shard.grad().defined()) shard.grad().zero_();
    }
    operation.answer(target);
    return true;
  }

 private:
  int64_t elements_;
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> shard_;
};

}  // namespace

ShardedWeight::ShardedWeight(Parameter& parameter, int64_t id,
                             const std::shared_ptr<ShardGroup>& group,
                             const std::shared_ptr<Unit>& unit, at::ScalarType dtype)
    : parameter_(parameter),
      id_(id),
      layout_(parameter.name, parameter.original, group->exchange.ranks().rank(),
              group->exchange.ranks().size()),
      dtype_(dtype),
      is_apart_(is_lowered() || group->shard_device != group->device) {
  const at::Tensor& original = parameter.original;
  if (unit) {
    unit->add(layout_, group->make_shard(layout_.part_of(original)), dtype);
    parameter.weight = untracked(unit->members.back().tensor.part);
    stand_in_ = gather_on_use(group, unit, layout_);
    replace_data(original, stand_in_, layout_.dtype);
  } else if (is_apart_) {
    parameter.weight = group->make_shard(layout_.part_of(original));
    replace_data(original, untracked(original).to(dtype), layout_.dtype);
  } else {
    parameter.weight = untracked(layout_.part_of(original));
  }
  parameter.weight.requires_grad_(original.requires_grad());
  placeholder_ = std::make_shared<GradientGuard>(layout_, parameter.weight)
                     ->make_tensor(layout_.sizes, layout_.strides,
                                   at::dtype(layout_.dtype).device(original.device()));
}

ShardedWeight::~ShardedWeight() {
  const at::Tensor& original = parameter_.original;
  if (guard_of(original.grad())) original.mutable_grad().reset();
  if (!stays_whole() || !is_lowered()) return;
  try {
    replace_data(original, untracked(original).to(layout_.dtype), layout_.dtype);
  } catch (const std::exception& error) {
    warn(fmt::format("{} stays in low precision: {}", layout_.name, error.what()));
  }
}

void ShardedWeight::require_unchanged() const {
  const at::Tensor& original = parameter_.original;
  const bool same_memory =
      stays_whole() || storage_identity(original) == storage_identity(stand_in_);
  if (same_memory && original.scalar_type() == dtype_ && original.sizes() == layout_.sizes &&
      original.strides() == layout_.strides) {
    return;
  }
  fail(
      "the sharded weight {} has been given other data, as by set_data() or Module::to(). Do that "
      "before prepare(), or write to it with copy_().",
      layout_.name);
}

const at::Tensor& ShardedWeight::current() {
  require_unchanged();
  const at::Tensor& shard = parameter_.weight;
  if (stays_whole() && is_apart_) {
    take_changes(untracked(shard), layout_.part_of(parameter_.original));
  } else if (stays_whole() && !shard.is_alias_of(parameter_.original)) {
    replace_data(shard, layout_.part_of(parameter_.original), layout_.dtype);
  }
  return shard;
}

PartedTensor ShardedWeight::for_publishing() const {
  return {.elements = layout_.elements,
          .dtype = dtype_,
          .part = untracked(parameter_.weight),
          .whole = layout_.flatten(parameter_.original)};
}

void ShardedWeight::hide_placeholder() {
  require_unchanged();
  at::Tensor& gradient = parameter_.original.mutable_grad();
  const at::Tensor shown = std::exchange(shown_, {});
  if (shown.defined() &&
      (!gradient.defined() || storage_identity(gradient) != storage_identity(shown))) {
    parameter_.weight.mutable_grad().reset();
  }
  if (guard_of(gradient)) gradient.reset();
}

void ShardedWeight::show_placeholder() {
  if (!parameter_.weight.grad().defined()) return;
  at::Tensor& gradient = parameter_.original.mutable_grad();
  if (!gradient.defined()) gradient = placeholder_;
  shown_ = gradient;
}

bool ShardedWeight::has_whole_gradient() const {
  const at::Tensor& gradient = parameter_.original.grad();
  return gradient.defined() && !guard_of(gradient);
}

PartedTensor ShardedWeight::take_whole_gradient() {
  PartedTensor tensor{
      .elements = layout_.elements, .dtype = layout_.dtype, .part = {}, .whole = {}};
  if (has_whole_gradient()) {
    tensor.whole = layout_.flatten(parameter_.original.grad()).to(layout_.dtype);
    parameter_.original.mutable_grad().reset();
  }
  at::Tensor& gradient = parameter_.weight.mutable_grad();
  tensor.accumulates = gradient.defined();
  if (!tensor.accumulates) {
    // With replicas, it goes straight to where they are averaged.
    if (parameter_.slot.defined()) gradient_memory_.reset();
    at::Tensor& memory = parameter_.slot.defined() ? parameter_.slot : gradient_memory_;
    const auto allocate = [&] { return at::empty_like(untracked(parameter_.weight)); };
    if (!memory.defined()) memory = allocate();
    gradient = is_referenced_elsewhere(memory) ? allocate() : memory;
  }
  tensor.part = gradient;
  parameter_.touched = true;
  return tensor;
}

}  // namespace accel::detail
