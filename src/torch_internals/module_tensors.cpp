#include "torch_internals/module_tensors.hpp"

#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

void list_tensors(const torch::nn::Module& module, std::vector<void*>& found);

// An explicit instantiation may name private members. If one is renamed, this fails to compile.
template <auto Parameters, auto Buffers, auto Children>
struct ModuleOpener {
  friend void list_tensors(const torch::nn::Module& module, std::vector<void*>& found) {
    for (const auto& item : module.*Parameters) found.push_back(identity(item.value()));
    for (const auto& item : module.*Buffers) found.push_back(identity(item.value()));
    for (const auto& item : module.*Children) list_tensors(*item.value(), found);
  }
};

template struct ModuleOpener<&torch::nn::Module::parameters_, &torch::nn::Module::buffers_,
                             &torch::nn::Module::children_>;

}  // namespace

std::vector<void*> tensor_identities(const torch::nn::Module& module) {
  std::vector<void*> found;
  list_tensors(module, found);
  return found;
}

}  // namespace accel::detail
