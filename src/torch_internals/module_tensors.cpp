#include "torch_internals/module_tensors.hpp"

#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

struct ModuleMembers {
  const torch::OrderedDict<std::string, at::Tensor>* parameters;
  const torch::OrderedDict<std::string, at::Tensor>* buffers;
  const torch::OrderedDict<std::string, std::shared_ptr<torch::nn::Module>>* children;
};

// An explicit instantiation may name private members. If one is renamed, this fails to compile.
template <auto Parameters, auto Buffers, auto Children>
struct ModuleOpener {
  friend ModuleMembers open_module(const torch::nn::Module& module) {
    return {&(module.*Parameters), &(module.*Buffers), &(module.*Children)};
  }
};
ModuleMembers open_module(const torch::nn::Module& module);

template struct ModuleOpener<&torch::nn::Module::parameters_, &torch::nn::Module::buffers_,
                             &torch::nn::Module::children_>;

void list_tensors(const torch::nn::Module& module, std::vector<void*>& found) {
  const ModuleMembers members = open_module(module);
  for (const auto& item : *members.parameters) found.push_back(identity(item.value()));
  for (const auto& item : *members.buffers) found.push_back(identity(item.value()));
  for (const auto& item : *members.children) list_tensors(*item.value(), found);
}

}  // namespace

void unregister_parameter(torch::nn::Module& module, const std::string& name) {
  const_cast<torch::OrderedDict<std::string, at::Tensor>*>(open_module(module).parameters)
      ->erase(name);
}

std::vector<void*> tensor_identities(const torch::nn::Module& module) {
  std::vector<void*> found;
  list_tensors(module, found);
  return found;
}

}  // namespace accel::detail
