#include "training/on_masters.hpp"

#include <c10/util/Type.h>

#include <unordered_map>

#include "base/report.hpp"
#include "optim/optimizer_state.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using torch::optim::Optimizer;

// An entry among the state that keeps torch::save from writing one rank's part as if it were all.
struct PartialState final : torch::optim::OptimizerCloneableParamState<PartialState> {
  using OptimizerParamState::serialize;
  void serialize(torch::serialize::OutputArchive& /*archive*/) const override {
    fail(
        "this optimizer's state is sharded, so torch::save() would write only one rank's part. Use "
        "save_state().");
  }

  static void* key() {
    static char unique = 0;
    return &unique;
  }
};

void require_element_wise(Optimizer& optimizer) {
  if (is_element_wise(optimizer)) return;
  fail(
      "{} cannot train sharded or divided weights, because it is not known to treat each element "
      "alone. Use "
      "SGD, Adam, AdamW, Adagrad or RMSprop, or NO_SHARD and a tp_size of 1. An optimizer of your "
      "own that does can "
      "also derive from accel::ElementWiseOptimizer.",
      c10::demangle(typeid(optimizer).name()));
}

// State may date from before prepare(), or have been loaded. Adagrad's is made in its constructor.
void fit_state(Optimizer& optimizer, const Parameter& parameter, const at::Tensor& replacement) {
  const auto state = optimizer.state().find(identity(parameter.original));
  if (state == optimizer.state().end()) return;
  for (at::Tensor* tensor : tensors_in(*state->second)) {
    if (tensor->sizes() != replacement.sizes()) {
      *tensor = parameter.sharded->layout().part_of(*tensor).clone();
    }
    *tensor = tensor->to(replacement.device(), replacement.scalar_type());
  }
}

// Likewise from a whole weight to this rank's slice of it.
void fit_to_placements(Optimizer& optimizer, const DataParallel& engine) {
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& weight : group.params()) {
      const auto placement = engine.placement_of(weight);
      if (placement && !placement->is_here()) optimizer.state().erase(identity(weight));
      if (!placement || !placement->cut_dim) continue;
      require_element_wise(optimizer);
      const auto state = optimizer.state().find(identity(weight));
      if (state == optimizer.state().end()) continue;
      for (at::Tensor* tensor : tensors_in(*state->second)) {
        if (tensor->sizes() == placement->sizes)
          *tensor = placement->slice_of(*tensor).to(weight.device());
      }
    }
  }
}

void move_state(Optimizer& optimizer, const at::Tensor& from, const at::Tensor& to) {
  const auto found = optimizer.state().find(identity(from));
  if (found == optimizer.state().end()) return;
  auto state = std::move(found->second);
  optimizer.state().erase(found);
  optimizer.state()[identity(to)] = std::move(state);
}

}  // namespace

void move_state_to_weights(Optimizer& optimizer, DataParallel& engine) {
  const OnMasters on_masters(optimizer, engine);
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& weight : group.params()) {
      const auto state = optimizer.state().find(identity(weight));
      if (state == optimizer.state().end()) continue;
      for (at::Tensor* tensor : tensors_in(*state->second)) {
        const bool is_narrow = tensor->is_floating_point() && tensor->element_size() == 2;
        *tensor = tensor->to(weight.device(), (is_narrow ? weight : *tensor).scalar_type());
      }
    }
  }
}

OnMasters::OnMasters(Optimizer& optimizer, DataParallel& engine)
    : optimizer_(optimizer), is_divided_(engine.model_parallel() != nullptr) {
  if (is_divided_) fit_to_placements(optimizer, engine);
  std::unordered_map<void*, Parameter*> replaced;
  for (Parameter* parameter : engine.parameters()) {
    if (parameter->sharded) replaced[identity(parameter->original)] = parameter;
  }
  if (replaced.empty() && !is_divided_) return;
  // All that can throw comes before the first swap.
  for (auto& group : optimizer.param_groups()) {
    for (at::Tensor& weight : group.params()) {
      const auto found = replaced.find(identity(weight));
      if (found == replaced.end()) continue;
      Parameter& parameter = *found->second;
      if (!std::exchange(has_shards_, true)) require_element_wise(optimizer);
      swaps_.push_back({&weight, &parameter, parameter.sharded->current()});
      fit_state(optimizer, parameter, swaps_.back().replacement);
    }
  }
  optimizer.state().erase(PartialState::key());
  for (const auto& [place, parameter, replacement] : swaps_) {
    *place = replacement;
    move_state(optimizer, parameter->original, replacement);
  }
}

OnMasters::~OnMasters() {
  for (const auto& [place, parameter, replacement] : swaps_) {
    move_state(optimizer_, replacement, parameter->original);
    *place = parameter->original;
  }
  if (is_partial() && !optimizer_.state().empty()) {
    optimizer_.state()[PartialState::key()] = std::make_unique<PartialState>();
  }
}

}  // namespace accel::detail
