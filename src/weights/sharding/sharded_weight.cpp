#include "weights/sharding/sharded_weight.hpp"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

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
                             const std::shared_ptr<ShardGroup>& group, const Keeping& keeping)
    : parameter_(parameter),
      id_(id),
      layout_(parameter.name, parameter.original, group->exchange.ranks().rank(),
              group->exchange.ranks().size()),
      is_apart_(group->shard_device != group->device) {
  const at::Tensor& original = parameter.original;
  if (keeping.home) {
    keeping.home->add(layout_, group->make_shard(layout_.part_of(original)));
    parameter.weight = untracked(keeping.home->members.back().tensor.part);
    stand_in_ = make_stand_in(group, keeping);
    replace_data(original, stand_in_);
  } else if (is_apart_) {
    parameter.weight = group->make_shard(layout_.part_of(original));
  } else {
    parameter.weight = untracked(layout_.part_of(original));
  }
  parameter.weight.requires_grad_(original.requires_grad());
  placeholder_ = std::make_shared<GradientGuard>(layout_, parameter.weight)
                     ->make_tensor(layout_.sizes, layout_.strides,
                                   at::dtype(layout_.dtype).device(original.device()));
}

at::Tensor ShardedWeight::make_stand_in(const std::shared_ptr<ShardGroup>& group,
                                        const Keeping& keeping) {
  if (keeping.mixed)
    keeping.mixed->borrow(keeping.home, keeping.low_precision.value_or(layout_.dtype));
  const auto& usual = keeping.mixed ? keeping.mixed : keeping.home;
  if (!keeping.low_precision) return gather_on_use(group, usual, layout_);

  const auto exact = group->gatherer.make_unit();
  exact->borrow(keeping.home, layout_.dtype);
  if (keeping.mixed) {
    exact->enclosing = keeping.mixed->enclosing;
    exact->enclosing.push_back(keeping.mixed->id);
  } else {
    rounded_ = at::empty_strided(layout_.sizes, layout_.strides,
                                 at::dtype(*keeping.low_precision).device(group->device))
                   .copy_(untracked(parameter_.original));
  }
  auto stand_in = gather_on_use(group, exact, layout_, rounded_);
  low_precision_.emplace(stand_in, *keeping.low_precision, keeping.readers,
                         keeping.mixed ? gather_on_use(group, usual, layout_) : rounded_);
  return stand_in;
}

ShardedWeight::~ShardedWeight() {
  const at::Tensor& original = parameter_.original;
  if (guard_of(original.grad())) original.mutable_grad().reset();
}

void ShardedWeight::require_unchanged() const {
  const at::Tensor& original = parameter_.original;
  const bool same_memory =
      stays_whole() || storage_identity(original) == storage_identity(stand_in_);
  if (same_memory && original.scalar_type() == layout_.dtype && original.sizes() == layout_.sizes &&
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
    untracked(shard).copy_(layout_.part_of(parameter_.original));
  } else if (stays_whole() && !shard.is_alias_of(parameter_.original)) {
    replace_data(shard, layout_.part_of(parameter_.original));
  }
  return shard;
}

std::optional<PartedTensor> ShardedWeight::for_publishing() const {
  const at::Tensor& whole = stays_whole() ? parameter_.original : rounded_;
  if (!whole.defined()) return std::nullopt;
  return PartedTensor{.elements = layout_.elements,
                      .dtype = whole.scalar_type(),
                      .part = untracked(parameter_.weight),
                      .whole = layout_.flatten(whole)};
}

void ShardedWeight::overwrite(const at::Tensor& whole) const {
  untracked(parameter_.weight).copy_(layout_.part_of(whole));
  if (rounded_.defined()) rounded_.copy_(whole);
}

// While the program has a weight whole, its data and perhaps its gradient are other tensors.
void ShardedWeight::hide_placeholder() {
  if (parameter_.is_summoned) return;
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
  if (parameter_.is_summoned || !parameter_.weight.grad().defined()) return;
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
