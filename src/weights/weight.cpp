#include "weights/weight.hpp"

#include "base/report.hpp"
#include "torch_internals/cpu_loops.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {

bool Parameter::has_local_gradient() const {
  const at::Tensor& gradient = weight.grad();
  return gradient.defined() &&
         (touched || !(gradient.is_same(slot) || gradient.is_same(sparse_mean)));
}

bool Parameter::has_sparse_gradient() const {
  return weight.grad().defined() && weight.grad().is_sparse();
}

void Parameter::drop_gradient() {
  window.hide();
  window.release();
  plain_backward = {};
  sparse_mean.reset();
  touched = false;
  spoiled_at = 0;
}

void Parameter::make_slot_writable() {
  if (slot.scalar_type() != gradient_dtype() || slot.sizes() != weight.sizes()) {
    fail(
        "the weight {} was {} when training began and is now {}. Convert or resize a model before "
        "prepare().",
        name, describe(slot), describe(weight));
  }
  // In plain LibTorch a gradient that the program has kept survives zero_grad() and the next
  // backward. So it moves out, rather than be overwritten.
  if (is_referenced_elsewhere(slot)) {
    move_to_own_memory(slot);
    slot = place_in(memory, slot);
  }
}

void Parameter::move_gradient_to_slot() {
  if (!has_sparse_gradient()) copy_gradient_to_slot();
}

void Parameter::copy_gradient_to_slot() {
  at::Tensor& gradient = weight.mutable_grad();
  if (!gradient.defined() || gradient.is_same(slot)) return;
  make_slot_writable();
  if (is_dense(gradient) && same_memory_order(gradient, slot) && gradient.dtype() == slot.dtype()) {
    copy_elements(slot, gradient, {.begin = 0, .end = slot.numel()});
  } else if (gradient.layout() == at::kStrided) {
    slot.copy_(gradient.detach());
  } else {
    slot.zero_().add_(gradient.detach());
  }
  gradient = slot;
}

void Parameter::fill_slot() {
  copy_gradient_to_slot();
  if (weight.grad().defined()) {
    sent = true;
  } else {
    make_slot_writable();
    slot.zero_();
  }
}

void Parameter::take_back_slot() {
  at::Tensor& late = weight.mutable_grad();
  if (late.defined()) slot.add_(late.detach());
  sent = sent || late.defined();
  late = slot;
}

void Replica::add(std::string name, const at::Tensor& weight, Listener inspect,
                  Listener on_gradient) {
  Parameter& parameter = *parameters.emplace_back(std::make_unique<Parameter>());
  parameter.name = std::move(name);
  parameter.original = parameter.weight = weight;
  parameter.inspector = std::make_unique<GradientHook>(
      weight, [&parameter, inspect = std::move(inspect)] { inspect(parameter); });
  parameter.hook = std::make_unique<GradientHook>(
      weight, [&parameter, on_gradient = std::move(on_gradient)] { on_gradient(parameter); });
}

std::vector<Parameter*> Replica::all_parameters() const {
  std::vector<Parameter*> all = shards ? shards->all_parameters() : std::vector<Parameter*>();
  for (const auto& parameter : parameters) all.push_back(parameter.get());
  return all;
}

}  // namespace accel::detail
