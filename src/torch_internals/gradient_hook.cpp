#include "torch_internals/gradient_hook.hpp"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

namespace accel::detail {
namespace {

using torch::autograd::PostAccumulateGradHook;
using torch::autograd::impl::post_acc_grad_hooks;

// A tensor has one slot for this kind of hook, so whatever was there runs first and is put back.
// Hooks on the AccumulateGrad node have no such limit, but vanish when the node is rebuilt.
struct ChainedHook final : PostAccumulateGradHook {
  void operator()(const at::Tensor& leaf) override {
    if (earlier) (*earlier)(leaf);
    callback();
  }

  std::unique_ptr<PostAccumulateGradHook> earlier;
  std::function<void()> callback;
  const GradientHook* owner = nullptr;
};

}  // namespace

GradientHook::GradientHook(at::Tensor leaf, std::function<void()> callback)
    : leaf_(std::move(leaf)) {
  auto hook = std::make_unique<ChainedHook>();
  hook->callback = std::move(callback);
  hook->owner = this;
  // A frozen tensor may have no autograd record, and so no slot to read.
  torch::autograd::impl::materialize_autograd_meta(leaf_);
  hook->earlier = std::move(post_acc_grad_hooks(leaf_));
  torch::autograd::impl::set_post_acc_grad_hooks(leaf_, std::move(hook));
}

GradientHook::~GradientHook() {
  std::unique_ptr<PostAccumulateGradHook>* place = &post_acc_grad_hooks(leaf_);
  while (auto* hook = dynamic_cast<ChainedHook*>(place->get())) {
    if (hook->owner == this) {
      *place = std::exchange(hook->earlier, nullptr);
      return;
    }
    place = &hook->earlier;
  }
}

}  // namespace accel::detail
