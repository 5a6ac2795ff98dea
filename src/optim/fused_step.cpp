#include "optim/fused_step.hpp"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>

#include <map>
#include <typeinfo>
#include <unordered_map>

#include "base/report.hpp"
#include "torch_internals/kernels.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using namespace torch::optim;

template <typename State>
State& state_for(Optimizer& optimizer, const at::Tensor& weight) {
  auto& state = optimizer.state()[identity(weight)];
  if (!state) state = std::make_unique<State>();
  return static_cast<State&>(*state);
}

void count_step(Optimizer& optimizer, const SGDOptions& options, WeightUpdate& update,
                bool is_repeat) {
  if (options.momentum() == 0) return;
  at::Tensor& momentum = state_for<SGDParamState>(optimizer, update.weight).momentum_buffer();
  update.step = momentum.defined() || is_repeat ? 2 : 1;
  update.state = {&momentum};
}

template <typename Options>
void count_step(Optimizer& optimizer, const Options& options, WeightUpdate& update,
                bool /*is_repeat*/) {
  using State =
      std::conditional_t<std::is_same_v<Options, AdamOptions>, AdamParamState, AdamWParamState>;
  auto& state = state_for<State>(optimizer, update.weight);
  update.step = ++state.step();
  update.state = {&state.exp_avg(), &state.exp_avg_sq()};
  if (options.amsgrad()) update.state.push_back(&state.max_exp_avg_sq());
}

template <typename Function>
void with_options(Optimizer& optimizer, size_t group, Function function) {
  const OptimizerOptions& options = optimizer.param_groups()[group].options();
  if (typeid(optimizer) == typeid(SGD)) {
    function(static_cast<const SGDOptions&>(options));
  } else if (typeid(optimizer) == typeid(Adam)) {
    function(static_cast<const AdamOptions&>(options));
  } else {
    function(static_cast<const AdamWOptions&>(options));
  }
}

// The kernels pair elements by their place in memory.
at::Tensor laid_out_like(const at::Tensor& tensor, const at::Tensor& weight) {
  if (tensor.sizes() != weight.sizes()) {
    fail("the optimizer holds {} for a weight that is {}. It belongs to another model.",
         describe(tensor), describe(weight));
  }
  const bool matches = same_memory_order(tensor, weight) && tensor.dtype() == weight.dtype() &&
                       tensor.device() == weight.device();
  return matches ? tensor : at::empty_like(weight.detach()).copy_(tensor.detach());
}

}  // namespace

bool has_fused_kernel(const Optimizer& optimizer) {
  const std::type_info& type = typeid(optimizer);
  return type == typeid(SGD) || type == typeid(Adam) || type == typeid(AdamW);
}

bool can_fuse(Optimizer& optimizer) {
  if (!has_fused_kernel(optimizer)) return false;
  for (const auto& group : optimizer.param_groups()) {
    for (const auto& weight : group.params()) {
      const at::Tensor& gradient = weight.grad();
      if (!gradient.defined() || (gradient.is_sparse() && typeid(optimizer) == typeid(SGD)))
        continue;
      if (!weight.is_floating_point() || !is_dense(weight) || gradient.layout() != at::kStrided) {
        return false;
      }
      // Up to LibTorch 2.13, this kernel leaves most elements as they are (pytorch/pytorch#191763).
      if (typeid(optimizer) == typeid(SGD) && weight.is_cpu() && weight.element_size() == 2)
        return false;
    }
  }
  return true;
}

std::vector<std::vector<WeightUpdate>> begin_fused_step(Optimizer& optimizer) {
  std::vector<std::vector<WeightUpdate>> rounds(1);
  std::unordered_map<void*, size_t> listings;
  for (size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    for (const auto& weight : optimizer.param_groups()[group].params()) {
      if (!weight.grad().defined() || weight.grad().is_sparse()) continue;
      bump_version(weight);
      const size_t round = listings[identity(weight)]++;
      WeightUpdate update{.weight = weight,
                          .gradient = laid_out_like(weight.grad(), weight),
                          .state = {},
                          .group = group};
      with_options(optimizer, group,
                   [&](const auto& options) { count_step(optimizer, options, update, round > 0); });
      for (at::Tensor* state : update.state) {
        if (state->defined()) *state = laid_out_like(*state, weight);
      }
      rounds.resize(std::max(rounds.size(), round + 1));
      rounds[round].push_back(std::move(update));
    }
  }
  return rounds;
}

void apply_updates(Optimizer& optimizer, std::span<const WeightUpdate> updates,
                   std::span<const Piece> pieces) {
  // One call takes one group's weights of one dtype, device and step number.
  using Key = std::tuple<size_t, int64_t, at::ScalarType, c10::DeviceType, c10::DeviceIndex>;
  std::map<Key, FusedOperands> calls;
  for (const Piece& piece : pieces) {
    const WeightUpdate& update = updates[piece.tensor];
    const auto cut = [&](const at::Tensor& tensor) { return flat_memory(tensor, piece.elements); };
    const auto device = update.weight.device();
    auto& operands = calls[{update.group, update.step, update.weight.scalar_type(), device.type(),
                            device.index()}];
    operands.weights.push_back(cut(update.weight));
    operands.gradients.push_back(cut(update.gradient));
    for (size_t kind = 0; kind < update.state.size(); ++kind) {
      operands.state.at(kind).push_back(cut(*update.state[kind]));
    }
  }
  for (const auto& call : calls) {
    with_options(optimizer, std::get<0>(call.first), [&](const auto& options) {
      fused_update(options, call.second, std::get<1>(call.first));
    });
  }
}

void apply_whole_updates(Optimizer& optimizer, std::span<const WeightUpdate> updates) {
  std::vector<Piece> pieces;
  for (size_t index = 0; index < updates.size(); ++index) {
    const WeightUpdate& update = updates[index];
    for (at::Tensor* state : update.state) {
      if (!state->defined()) *state = at::zeros_like(update.weight.detach());
    }
    if (update.weight.numel() > 0) pieces.push_back({index, {.end = update.weight.numel()}});
  }
  apply_updates(optimizer, updates, pieces);
}

}  // namespace accel::detail
