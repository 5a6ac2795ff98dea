#include "training/on_masters.hpp"

#include <unordered_map>

#include "optim/optimizer_state.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

void move_state(torch::optim::Optimizer& optimizer, const at::Tensor& from, const at::Tensor& to) {
  const auto found = optimizer.state().find(identity(from));
  if (found == optimizer.state().end()) return;
  auto state = std::move(found->second);
  optimizer.state().erase(found);
  optimizer.state()[identity(to)] = std::move(state);
}

}  // namespace

OnMasters::OnMasters(torch::optim::Optimizer& optimizer, DataParallel& engine)
    : optimizer_(optimizer) {
  std::unordered_map<void*, MasterWeight*> masters;
  for (const Parameter* parameter : engine.parameters()) {
    if (parameter->master) masters[identity(parameter->weight)] = parameter->master.get();
  }
  if (masters.empty()) return;
  // All that can throw comes before the first swap.
  std::vector<at::Tensor> replacements;
  for (auto& group : optimizer.param_groups()) {
    for (at::Tensor& weight : group.params()) {
      const auto master = masters.find(identity(weight));
      if (master == masters.end()) continue;
      replacements.push_back(master->second->current());
      swaps_.push_back({.place = &weight, .weight = weight});
      const auto state = optimizer.state().find(identity(weight));
      if (state == optimizer.state().end()) continue;
      // Adagrad makes its state when it is constructed, perhaps from the low-precision weight.
      for (at::Tensor* tensor : tensors_in(*state->second)) *tensor = tensor->to(at::kFloat);
    }
  }
  for (size_t index = 0; index < swaps_.size(); ++index) {
    const Swap& swap = swaps_[index];
    *swap.place = replacements[index];
    swap.place->mutable_grad() = swap.weight.grad();
    move_state(optimizer, swap.weight, *swap.place);
  }
}

OnMasters::~OnMasters() {
  for (const Swap& swap : swaps_) {
    move_state(optimizer_, *swap.place, swap.weight);
    swap.place->mutable_grad().reset();
    *swap.place = swap.weight;
  }
}

}  // namespace accel::detail
