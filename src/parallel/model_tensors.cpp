#include <accel/detail/model_tensors.hpp>

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

namespace accel::detail {
namespace {

template <typename List>
NamedTensors from_script(const List& list) {
  NamedTensors tensors;
  for (const auto& item : list) {
    if (item.value.defined()) tensors.emplace_back(item.name, item.value);
  }
  return tensors;
}

}  // namespace

ModelTensors tensors_of(const torch::nn::Module& module) {
  return {.identity = &module,
          .parameters = module.named_parameters().pairs(),
          .buffers = [buffers = module.named_buffers().pairs()] { return buffers; }};
}

ModelTensors tensors_of(const torch::jit::Module& module) {
  return {.identity = module._ivalue().get(),
          .parameters = from_script(module.named_parameters()),
          .buffers = [module] { return from_script(module.named_buffers()); }};
}

}  // namespace accel::detail
