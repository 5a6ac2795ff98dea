#include "graph/interpreter.hpp"

#include <ATen/ops/randint.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include <set>

#include "base/integers.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "graph/functions.hpp"
#include "torch_internals/generators.hpp"
#include "torch_internals/interception.hpp"

namespace accel::detail {
namespace {

std::string place_of(const Node& node) {
  return printable(node.module.empty() ? node.target : node.target + " in " + node.module);
}

bool holds_values(const Argument& argument) {
  bool holds = false;
  argument.for_each_value([&](ValueId /*value*/) { holds = true; });
  return holds;
}

// One of the dispatcher's operators, with its constant arguments in place.
class OperatorCall {
 public:
  OperatorCall(const Node& node, c10::OperatorHandle handle, Retargeting target)
      : handle_(std::move(handle)), target_(std::move(target)) {
    const c10::FunctionSchema& schema = handle_.schema();
    for (const auto& [name, argument] : node.inputs) {
      if (!schema.argumentIndexWithName(name))
        fail("this LibTorch's operator has no argument {}. Export with the same version",
             printable(name));
    }
    for (const c10::Argument& declared : schema.arguments()) {
      const Argument* given = node.input(declared.name());
      if (given == nullptr && !declared.default_value())
        fail("its argument {} is missing", declared.name());
      const bool varies = given != nullptr && holds_values(*given);
      if (varies) variables_.emplace_back(constants_.size(), given);
      const bool is_constant = given != nullptr && !varies;
      constants_.push_back(is_constant ? converted(*given, declared, {})
                                       : declared.default_value().value_or(c10::IValue()));
    }
    const std::string& name = schema.name();
    fills_self_ =
        name.find("index_") != std::string::npos || name.find("scatter") != std::string::npos;
  }

  Values operator()(std::span<const c10::IValue> values) const {
    Values stack = constants_;
    for (const auto& [index, argument] : variables_)
      stack[index] = converted(*argument, handle_.schema().arguments()[index], values);
    if (fills_self_) {
      give_dtype_of_self(stack);
    } else if (target_.narrows() && !handle_.hasTag(at::Tag::pointwise)) {
      narrow_mixed_dtypes(stack);
    }
    handle_.callBoxed(stack);
    return stack;
  }

 private:
  [[nodiscard]] c10::IValue converted(const Argument& argument, const c10::Argument& declared,
                                      std::span<const c10::IValue> values) const {
    return convert(resolve(argument, values, target_), declared.type(), declared.N().value_or(0));
  }

  // Models write `values.to(target.dtype)`, which an export turns into the dtype of that moment.
  static void give_dtype_of_self(Values& stack) {
    if (stack.empty() || !is_floating(stack[0])) return;
    const at::ScalarType dtype = stack[0].toTensor().scalar_type();
    for (c10::IValue& value : stack) {
      if (is_floating(value) && value.toTensor().scalar_type() != dtype)
        value = value.toTensor().to(dtype);
    }
  }

  // A recorded cast has left an activation in the former dtype, and it now meets a weight.
  void narrow_mixed_dtypes(Values& stack) const {
    const auto has = [](at::ScalarType dtype) {
      return [dtype](const c10::IValue& value) {
        return is_floating(value) && value.toTensor().scalar_type() == dtype;
      };
    };
    if (handle_.schema().is_mutable() || std::ranges::none_of(stack, has(target_.dtype))) return;
    for (c10::IValue& value : stack) {
      if (has(target_.recorded_dtype)(value)) value = value.toTensor().to(target_.dtype);
    }
  }

  c10::OperatorHandle handle_;
  Retargeting target_;
  Values constants_;
  std::vector<std::pair<size_t, const Argument*>> variables_;
  bool fills_self_ = false;
};

// One number from the usual generator seeds the call's own stream.
Interpreter::Call in_own_stream(Interpreter::Call call, uint64_t stream, c10::Device device) {
  return [call = std::move(call), stream, device](std::span<const c10::IValue> values) {
    const auto seed = at::randint(INT64_MAX, {}, at::kLong).item<int64_t>();
    const auto restore = c10::make_scope_exit(
        [usual = GeneratorState(default_generator(device))] { usual.restore(); });
    seed_generator(device, mix_seed(seed, stream));
    return call(values);
  };
}

void list_unusable(const Graph& graph, std::span<const std::string> trusted,
                   std::set<std::string>& missing, std::set<std::string>& refused) {
  for (const Node& node : graph.nodes) {
    for (const auto& [name, argument] : node.inputs) {
      if (const auto* inner = argument.as<Argument::Subgraph>())
        list_unusable(**inner, trusted, missing, refused);
    }
    if (is_function(node.target)) continue;
    const auto handle = find_operator(node.target);
    if (!handle) missing.insert(printable(node.target));
    if (handle && !is_allowed(*handle, trusted)) refused.insert(printable(node.target));
  }
}

void require_usable_operators(const Graph& graph, std::span<const std::string> trusted) {
  std::set<std::string> missing;
  std::set<std::string> refused;
  list_unusable(graph, trusted, missing, refused);
  if (!refused.empty()) {
    fail(
        "it calls {}, which could reach files or the network. To allow an extension's operators, "
        "name their namespace in trusted_namespaces",
        fmt::join(refused, ", "));
  }
  if (!missing.empty()) {
    fail(
        "it calls {}, which this program lacks. Link the library that defines it, or export the "
        "model without it, with the PyTorch of the same version as this LibTorch",
        fmt::join(missing, ", "));
  }
}

void store(const Argument& place, const c10::IValue& result, Values& values) {
  if (const auto* value = place.as<ValueId>()) values[value->index] = result;
  const auto* places = place.as<Argument::List>();
  if (places == nullptr) return;
  const auto results = result.toListRef();
  TORCH_CHECK(results.size() == places->size(), "it gives ", results.size(), " tensors, but gave ",
              places->size(), " when it was exported");
  for (size_t index = 0; index < results.size(); ++index)
    store((*places)[index], results[index], values);
}

}  // namespace

Interpreter::Interpreter(std::shared_ptr<const Graph> graph, Retargeting target,
                         std::span<const std::string> trusted_namespaces)
    : graph_(std::move(graph)), target_(std::move(target)) {
  require_usable_operators(*graph_, trusted_namespaces);
  // The constants outlive this call, and may be saved for backward.
  const c10::InferenceMode outlives_inference(false);
  const WithoutInterceptors unseen;
  std::vector<std::optional<size_t>> last_uses(graph_->values.size());
  for (const Node& node : graph_->nodes) {
    const auto note_use = [&](ValueId value) { last_uses.at(value.index) = steps_.size(); };
    for (const auto& [name, argument] : node.inputs) argument.for_each_value(note_use);
    for (const Argument& result : node.outputs) result.for_each_value(note_use);
    try {
      const auto handle = is_function(node.target) ? std::nullopt : find_operator(node.target);
      steps_.push_back({.call = handle ? Call(OperatorCall(node, *handle, target_))
                                       : bind_function(node, target_, trusted_namespaces)});
      if (Call& call = steps_.back().call; node.stream != 0)
        call = in_own_stream(std::move(call), node.stream, target_.device);
    } catch (const Error& error) {
      fail("its call of {} is wrong: {}", place_of(node), without_label(error.what()));
    }
  }
  for (const Argument& output : graph_->outputs)
    output.for_each_value([&](ValueId value) { last_uses.at(value.index).reset(); });
  for (size_t value = 0; value < last_uses.size(); ++value) {
    if (const auto step = last_uses[value]) steps_[*step].freed.push_back(value);
  }
}

Values Interpreter::run(Values inputs, c10::function_ref<void(const Values&)> observe) const {
  TORCH_CHECK(inputs.size() == graph_->inputs.size(), "a graph of ", graph_->inputs.size(),
              " inputs is given ", inputs.size());
  Values values(graph_->values.size());
  for (size_t index = 0; index < inputs.size(); ++index)
    values[graph_->inputs[index].index] = std::move(inputs[index]);
  for (size_t index = 0; index < steps_.size(); ++index) {
    const Node& node = graph_->nodes[index];
    try {
      const Values results = steps_[index].call(values);
      if (observe) observe(results);
      for (size_t result = 0; result < std::min(results.size(), node.outputs.size()); ++result)
        store(node.outputs[result], results[result], values);
    } catch (c10::Error& error) {
      error.add_context(fmt::format("in the model's call of {}", place_of(node)));
      throw;
    }
    for (const size_t value : steps_[index].freed) values[value] = {};
  }
  Values outputs;
  outputs.reserve(graph_->outputs.size());
  for (const Argument& output : graph_->outputs)
    outputs.push_back(resolve(output, values, target_));
  return outputs;
}

}  // namespace accel::detail
