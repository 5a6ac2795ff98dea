#include "graph/functions.hpp"

#include <accel/recompute.hpp>

#include <ATen/Functions.h>

#include "base/report.hpp"
#include "formats/pt2/numbers.hpp"
#include "kernels/batch_norm.hpp"
#include "kernels/rowwise.hpp"
#include "rewrite/rewrite.hpp"
#include "torch_internals/autocast.hpp"

namespace accel::detail {
namespace {

// A function's subgraphs, and its other arguments in their order.
struct FunctionInputs {
  std::shared_ptr<const std::vector<Interpreter>> held;
  std::span<const Interpreter> graphs = *held;
  const Closure* closure = nullptr;
  Values arguments{};

  /// The arguments from `first` on, with lists opened up.
  [[nodiscard]] Values flattened(size_t first) const {
    Values flat;
    for (size_t index = first; index < arguments.size(); ++index) {
      const c10::IValue& value = arguments[index];
      std::ranges::copy(value.isList() ? value.toListRef() : c10::ArrayRef(value),
                        std::back_inserter(flat));
    }
    return flat;
  }
};

bool is_true(const c10::IValue& condition) {
  return condition.isTensor() ? condition.toTensor().is_nonzero() : condition.toScalar().toBool();
}

Values with_grad_mode(const FunctionInputs& inputs) {
  const at::AutoGradMode mode(inputs.arguments.at(0).toBool());
  return inputs.graphs[0].run(inputs.flattened(1));
}

// The arguments are those of `torch.autocast`: a kind of device, a dtype, `enabled` and
// `cache_enabled`.
Values with_autocast(const FunctionInputs& inputs) {
  const Retargeting& target = inputs.graphs[0].target();
  const Values& arguments = inputs.arguments;
  if (arguments.at(0).toStringRef() != target.recorded_device)
    return inputs.graphs[0].run(inputs.flattened(4));
  AutocastState state = AutocastState::current(target.device.type());
  state.enabled = arguments.at(2).toBool();
  if (state.enabled && !arguments[1].isNone()) state.dtype = arguments[1].toScalarType();
  const AutocastScope scope(state);
  return inputs.graphs[0].run(inputs.flattened(4));
}

// As in `torch.cond`, a weight that only the other branch uses gets a gradient of zeros.
Values choose_branch(const FunctionInputs& inputs) {
  const Values operands = inputs.flattened(1);
  Values results = inputs.graphs[is_true(inputs.arguments.at(0)) ? 0 : 1].run(operands);
  for (const c10::IValue& operand : operands) {
    if (!at::GradMode::is_enabled() || !is_floating(operand) || !operand.toTensor().requires_grad())
      continue;
    const at::Tensor zero = operand.toTensor().unsqueeze(0).narrow(0, 0, 0).sum();
    for (c10::IValue& result : results) {
      if (is_floating(result)) result = result.toTensor() + zero.to(result.toTensor().dtype());
    }
  }
  return results;
}

Values repeat_while(const FunctionInputs& inputs) {
  Values state = inputs.flattened(0);
  const size_t carried = state.size() - inputs.flattened(1).size();
  while (is_true(inputs.graphs[0].run(state).at(0))) {
    const Values next = inputs.graphs[1].run(state);
    TORCH_CHECK(next.size() == carried, "the loop's body returns another number of values");
    std::ranges::copy(next, state.begin());
  }
  state.resize(carried);
  return state;
}

// The experts of transformers' mixtures call this on CPUs. Expert i gets the rows up to `ends[i]`,
// and rows after the last expert's give zeros.
Values multiply_groups(const FunctionInputs& inputs) {
  const at::Tensor& rows = inputs.arguments.at(0).toTensor();
  const auto weights = inputs.arguments.at(1).toTensor().unbind();
  const at::Tensor ends = inputs.arguments.at(2).toTensor().to(at::kCPU, at::kLong).contiguous();
  auto groups = rows.tensor_split(at::IntArrayRef(ends.const_data_ptr<int64_t>(), ends.numel()));
  TORCH_CHECK(!weights.empty() && groups.size() == weights.size() + 1, "each group needs a matrix");
  for (size_t group = 0; group < weights.size(); ++group)
    groups[group] = at::mm(groups[group].to(weights[group].dtype()), weights[group]);
  groups.back() = groups[0].new_zeros({groups.back().size(0), groups[0].size(1)});
  return {at::cat(groups)};
}

using Constants = at::ArrayRef<c10::IValue>;

// A formula that `fuse_operators` has found. Its first `Count` arguments are the subgraph's inputs,
// and the others are constants.
template <size_t Count, auto Fused>
Values run_fused(const FunctionInputs& inputs) {
  Values operands = at::ArrayRef(inputs.arguments).slice(0, Count).vec();
  Tensors tensors;
  for (const c10::IValue& operand : operands) {
    if (operand.isTensor() && suits_kernels(operand.toTensor()))
      tensors.push_back(operand.toTensor());
  }
  if (tensors.size() == Count && inputs.graphs[0].target().dtype == at::kFloat) {
    if (std::optional<at::Tensor> result = Fused(tensors, Constants(inputs.arguments).slice(Count)))
      return {*result};
  }
  return inputs.graphs[0].run(std::move(operands));
}

auto fused_rms_norm(const Tensors& given, Constants eps) {
  return fast_norm(Norm::Rms, given, eps.at(0).toScalar().toDouble());
}

auto fused_gate(const Tensors& given, Constants /*none*/) { return fast_gate(given[0], given[1]); }

auto fused_tanh_gelu(const Tensors& given, Constants /*none*/) {
  return at::gelu(given[0], "tanh");
}

auto fused_rotary(const Tensors& given, Constants half) {
  const bool cuts_in_middle = given[0].dim() == 4 && given[0].size(3) / 2 == half.at(0).toInt();
  return cuts_in_middle ? fast_rotary(given[0], given[1], given[2]) : std::nullopt;
}

std::optional<at::Tensor> fused_batch_norm(const Tensors& given, Constants numbers) {
  // The rewrite that takes statistics over all ranks must see the operator.
  const auto rewrites = RewriteScope::active();
  if (rewrites && rewrites->has(Rewrite::Phase::Exchange)) return std::nullopt;
  return fast_batch_norm({.x = given[0],
                          .weight = given[1],
                          .bias = given[2],
                          .running_mean = given[3],
                          .running_var = given[4],
                          .momentum = numbers.at(0).toScalar().toDouble(),
                          .eps = numbers.at(1).toScalar().toDouble(),
                          .residual = given.size() > 5 ? given[5] : at::Tensor(),
                          .rectifies = true});
}

// See `recompute_modules`. The state is captured, as a C++ module's weights would be.
Values recompute(const FunctionInputs& inputs) {
  Values operands = inputs.flattened(1);
  std::vector<size_t> places;
  Tensors tensors;
  for (size_t index = 0; std::cmp_less(index, inputs.arguments.at(0).toInt()); ++index) {
    if (!operands.at(index).isTensor() || !operands[index].toTensor().defined()) continue;
    places.push_back(index);
    tensors.push_back(std::exchange(operands[index], {}).toTensor());
  }
  const auto region = [graphs = inputs.held, operands, places](const Tensors& given) {
    Values all = operands;
    for (size_t index = 0; index < places.size(); ++index) all[places[index]] = given[index];
    return graphs->front().run(std::move(all));
  };
  return checkpoint(region, std::move(tensors));
}

Values call_closure(const FunctionInputs& inputs) {
  TORCH_CHECK(inputs.closure != nullptr, "only accel itself can call this function");
  return {inputs.closure->call(inputs.arguments)};
}

Values to_channels_last(const FunctionInputs& inputs) {
  const at::Tensor& images = inputs.arguments.at(0).toTensor();
  return {suits_kernels(images) && images.dim() == 4
              ? images.contiguous(at::MemoryFormat::ChannelsLast)
              : images};
}

Values to_contiguous(const FunctionInputs& inputs) {
  const c10::IValue& value = inputs.arguments.at(0);
  return {value.isTensor() && value.toTensor().layout() == at::kStrided
              ? value.toTensor().contiguous()
              : value};
}

struct KnownFunction {
  size_t graphs = 0;
  Values (*run)(const FunctionInputs&) = nullptr;
};

const std::map<std::string_view, KnownFunction>& graph_functions() {
  static const std::map<std::string_view, KnownFunction> all{
      {"accel::rms_norm", {1, run_fused<2, fused_rms_norm>}},
      {"accel::gate", {1, run_fused<2, fused_gate>}},
      {"accel::tanh_gelu", {1, run_fused<1, fused_tanh_gelu>}},
      {"accel::rotary", {1, run_fused<3, fused_rotary>}},
      {"accel::batch_norm_relu", {1, run_fused<5, fused_batch_norm>}},
      {"accel::batch_norm_add_relu", {1, run_fused<6, fused_batch_norm>}},
      {"accel::recompute", {1, recompute}},
      {"accel::exchange", {0, call_closure}},
      {"accel::move_positions", {0, call_closure}},
      {"accel::attention", {0, call_closure}},
      {"accel::channels_last", {0, to_channels_last}},
      {"accel::contiguous", {0, to_contiguous}},
      {"higher_order::wrap_with_set_grad_enabled", {1, with_grad_mode}},
      {"higher_order::wrap_with_autocast", {1, with_autocast}},
      {"higher_order::cond", {2, choose_branch}},
      {"higher_order::while_loop", {2, repeat_while}},
      {"transformers::grouped_mm_fallback", {0, multiply_groups}}};
  return all;
}

// "floordiv" for "_operator.floordiv", and nothing for an operator.
std::string_view python_name(std::string_view target) {
  return target.find("::") == std::string_view::npos ? target.substr(target.rfind('.') + 1) : "";
}

SizeValue as_number(const c10::IValue& value) {
  if (value.isBool()) return value.toBool();
  return value.isInt() ? SizeValue(value.toInt()) : SizeValue(value.toDouble());
}

}  // namespace

bool is_function(std::string_view target) {
  return graph_functions().contains(target) || is_arithmetic(python_name(target));
}

Interpreter::Call bind_function(const Node& node, const Retargeting& target,
                                std::span<const std::string> trusted_namespaces) {
  const auto found = graph_functions().find(node.target);
  const KnownFunction function = found != graph_functions().end() ? found->second : KnownFunction();
  std::vector<Interpreter> graphs;
  for (const auto& [name, argument] : node.inputs) {
    if (const auto* inner = argument.as<Argument::Subgraph>())
      graphs.emplace_back(*inner, target, trusted_namespaces);
  }
  if (graphs.size() != function.graphs) fail("it needs {} subgraphs", function.graphs);
  return [&node, target, function,
          held = std::make_shared<const std::vector<Interpreter>>(std::move(graphs))](
             std::span<const c10::IValue> values) -> Values {
    FunctionInputs inputs{.held = held};
    for (const auto& [name, argument] : node.inputs) {
      if (const auto* closure = argument.as<std::shared_ptr<const Closure>>()) {
        inputs.closure = closure->get();
      } else if (argument.as<Argument::Subgraph>() == nullptr) {
        inputs.arguments.push_back(resolve(argument, values, target));
      }
    }
    if (function.run != nullptr) return function.run(inputs);
    std::vector<SizeValue> operands(inputs.arguments.size());
    std::ranges::transform(inputs.arguments, operands.begin(), as_number);
    return {std::visit([](auto result) { return c10::IValue(result); },
                       calculate(python_name(node.target), operands))};
  };
}

}  // namespace accel::detail
