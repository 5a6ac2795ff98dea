#include "kernels/kernel.hpp"

#include <ATen/Functions.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "torch_internals/opaque_call.hpp"
#include "torch_internals/operator_hooks.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using torch::autograd::AutogradContext;

thread_local GradientPlaces* gradient_places = nullptr;

auto without_rewrites() {
  return c10::make_scope_exit([earlier = set_hooks_enabled(false)] { set_hooks_enabled(earlier); });
}

struct KernelCall final : torch::CustomClassHolder {
  std::shared_ptr<const Kernel> kernel;
  PlainForm plain;
  /// Only what is known in forward is filled in.
  KernelBackward pass;
};

at::Tensor leaf_with_same_elements(const at::Tensor& input) {
  if (!input.requires_grad()) return {};
  const at::Tensor whole = input.is_leaf() || !input.is_view() ? input : at::Tensor(input._base());
  return whole.is_leaf() && whole.sizes() == input.sizes() && whole.strides() == input.strides()
             ? whole
             : at::Tensor();
}

// The gradients do not depend on an input that was not saved, so zeros can stand in for it.
Tensors differentiate_plain_form(const KernelCall& call, const KernelBackward& pass) {
  Tensors inputs;
  Tensors wanted;
  for (size_t index = 0; index < pass.inputs.size(); ++index) {
    const at::Tensor& saved = pass.inputs[index];
    const bool is_wanted = pass.needs_gradient[index];
    // An alias of its own, since one input may be another, or be computed from another.
    inputs.push_back(saved.defined()
                         ? saved.alias()
                         : at::zeros(pass.shapes[index], at::kFloat).set_requires_grad(is_wanted));
    if (is_wanted) wanted.push_back(inputs.back());
  }
  const Tensors found = torch::autograd::grad({call.plain(inputs)}, wanted,
                                              {call.kernel->gradient_of_plain_form(pass)},
                                              /*retain_graph=*/true, /*create_graph=*/true);
  Tensors gradients;
  auto next = found.begin();
  for (const bool is_wanted : pass.needs_gradient)
    gradients.push_back(is_wanted ? *next++ : at::Tensor());
  return gradients;
}

// `Name` gives the autograd node its name.
template <typename Name>
struct KernelFunction : torch::autograd::Function<Name> {
  KernelFunction() = delete;

  static at::Tensor forward(AutogradContext* context, at::TensorList given,
                            const c10::intrusive_ptr<KernelCall>& call) {
    Tensors saved = given.vec();
    const Tensors results = call_opaquely(given, [&] { return call->kernel->forward(saved); });
    for (size_t index = 0; index < saved.size(); ++index) {
      if (!call->kernel->reads_in_backward(index, call->pass.needs_gradient)) saved[index].reset();
    }
    saved.insert(saved.end(), results.begin() + 1, results.end());
    context->save_for_backward(std::move(saved));
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    context->set_materialize_grads(false);
    return results[0];
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const auto& call = static_cast<const KernelCall&>(*context->saved_data["call"].toCapsule());
    KernelBackward pass = call.pass;
    const size_t count = pass.shapes.size();
    if (!gradients[0].defined()) return Tensors(count + 1);
    Tensors read = context->get_saved_variables();
    pass.inputs = at::TensorList(read).slice(0, count).vec();
    pass.notes = at::TensorList(read).slice(count).vec();
    pass.gradient =
        read.emplace_back(gradients[0].is_sparse() ? gradients[0].to_dense() : gradients[0]);
    for (size_t index = 0; index < count; ++index)
      pass.needs_gradient[index] = context->needs_input_grad(index);
    const auto plain_operators = without_rewrites();
    Tensors results = at::GradMode::is_enabled()
                          ? differentiate_plain_form(call, pass)
                          : call_opaquely(read, [&] { return call.kernel->backward(pass); });
    results.resize(count + 1);
    return results;
  }
};

struct ProductKernelNode : KernelFunction<ProductKernelNode> {};
struct FusedKernelNode : KernelFunction<FusedKernelNode> {};

}  // namespace

at::Tensor KernelBackward::allocate(size_t input) const {
  const bool has_places = leaves[input].defined() && gradient_places != nullptr;
  at::Tensor place = has_places ? gradient_places->lend(leaves[input]) : at::Tensor();
  if (!place.defined() || !place.is_contiguous()) place = at::empty(shapes[input], at::kFloat);
  if (has_places && is_leaf[input]) {
    gradient_places->pending_.try_emplace(
        {torch::autograd::get_current_graph_task_id(), identity(leaves[input])},
        place.getIntrusivePtr());
  }
  return place;
}

at::Tensor KernelBackward::find_pending(size_t input) const {
  if (gradient_places == nullptr || !is_leaf[input]) return {};
  const auto found = gradient_places->pending_.find(
      {torch::autograd::get_current_graph_task_id(), identity(leaves[input])});
  return found != gradient_places->pending_.end() ? at::Tensor(found->second.lock()) : at::Tensor();
}

bool suits_kernels(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.scalar_type() == at::kFloat &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.has_storage() &&
         !tensor.is_neg() && !tensor._is_zerotensor() && tensor.numel() > 0;
}

at::Tensor run_kernel(std::shared_ptr<const Kernel> kernel, const Tensors& inputs,
                      PlainForm plain) {
  const auto plain_operators = without_rewrites();
  if (!at::GradMode::is_enabled() || std::ranges::none_of(inputs, &at::Tensor::requires_grad))
    return call_opaquely(inputs, [&] { return kernel->forward(inputs); })[0];
  const auto call = c10::make_intrusive<KernelCall>();
  call->kernel = std::move(kernel);
  call->plain = std::move(plain);
  for (const at::Tensor& input : inputs) {
    call->pass.needs_gradient.push_back(input.requires_grad());
    call->pass.shapes.push_back(input.sizes().vec());
    call->pass.is_leaf.push_back(input.requires_grad() && input.is_leaf());
    call->pass.leaves.push_back(leaf_with_same_elements(input));
  }
  return call->kernel->makes_rows() ? ProductKernelNode::apply(at::TensorList(inputs), call)
                                    : FusedKernelNode::apply(at::TensorList(inputs), call);
}

GradientPlaces::GradientPlaces() : outer_(std::exchange(gradient_places, this)) {}
GradientPlaces::~GradientPlaces() { gradient_places = outer_; }

}  // namespace accel::detail
