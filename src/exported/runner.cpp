#include "exported/runner.hpp"

#include <ATen/Functions.h>

#include "base/text.hpp"
#include "graph/fusion.hpp"
#include "rewrite/rewrite.hpp"

namespace accel::detail {
namespace {

using Role = ProgramInput::Kind;

// That of most of the floating parameters' bytes.
at::ScalarType usual_dtype(const ExportedProgram& program) {
  std::map<at::ScalarType, int64_t> bytes{{at::kFloat, 0}};
  for (const auto& [name, tensor] : program.weights) {
    const at::ScalarType dtype = dtype_named(tensor.type->name);
    if (tensor.is_parameter && at::isFloatingType(dtype)) bytes[dtype] += tensor.bytes.size();
  }
  return std::ranges::max_element(bytes, {}, [](const auto& entry) { return entry.second; })->first;
}

at::Tensor find_tensor(const ExportedProgram& program, const ProgramInput& input,
                       const TensorsByName& state, const TensorsByName& constants) {
  const TensorsByName& tensors =
      input.kind == Role::Constant && constants.contains(input.name) ? constants : state;
  const auto found = tensors.find(input.name);
  const auto& stored = program.weights.contains(input.name) ? program.weights : program.constants;
  if (found != tensors.end() && found->second.sizes() == stored.at(input.name).sizes)
    return found->second;
  fail("it needs a tensor {} that the model lacks, or has in another shape", printable(input.name));
}

}  // namespace

ProgramRunner::ProgramRunner(const ExportedProgram& program, Graph graph,
                             const TensorsByName& state, const TensorsByName& constants,
                             std::vector<std::string> trusted_namespaces)
    : graph_(std::make_shared<const Graph>(std::move(graph))),
      trusted_namespaces_(std::move(trusted_namespaces)),
      check_(program),
      recorded_{.recorded_device = program.device} {
  recorded_.dtype = recorded_.recorded_dtype = usual_dtype(program);
  for (const ProgramInput& input : program.inputs) {
    const at::Tensor tensor =
        input.kind <= Role::Constant ? find_tensor(program, input, state, constants) : at::Tensor();
    inputs_.emplace_back(input.kind, tensor);
    if (input.kind < Role::Constant && !first_weight_.defined()) first_weight_ = tensor;
    const auto stored = program.weights.find(input.name);
    if (input.kind == Role::Parameter && stored != program.weights.end() &&
        dtype_named(stored->second.type->name) == recorded_.dtype) {
      typical_.push_back(tensor);
    }
  }
  interpreter_ = std::make_shared<const Interpreter>(graph_, recorded_, trusted_namespaces_);
}

// Mixed precision gives float32 masters only to the weights that are trained.
Retargeting ProgramRunner::find_target(std::span<const at::Tensor> inputs) const {
  Retargeting target = recorded_;
  if (first_weight_.defined()) {
    target.device = first_weight_.device();
  } else if (!inputs.empty()) {
    target.device = inputs[0].device();
  }
  for (const at::Tensor& weight : typical_) {
    if (weight.scalar_type() != recorded_.dtype) target.dtype = weight.scalar_type();
  }
  return target;
}

GpuCapture& ProgramRunner::captured() {
  if (capture_) return *capture_;
  std::vector<bool> is_state;
  is_state.reserve(inputs_.size());
  for (const auto& [kind, tensor] : inputs_) is_state.push_back(tensor.defined());
  return capture_.emplace(*graph_, interpreter_, std::move(is_state));
}

void ProgramRunner::retarget(const Retargeting& target) {
  compiled_.reset();
  capture_.reset();
  const c10::InferenceMode outlives_inference(false);
  for (auto& [kind, tensor] : inputs_) {
    const bool moves =
        kind == Role::Constant && (target.recorded_device == "cpu" || tensor.dim() > 0);
    if (moves) tensor = tensor.to(target.device);
  }
  interpreter_ = std::make_shared<const Interpreter>(graph_, target, trusted_namespaces_);
}

std::vector<at::Tensor> ProgramRunner::run(std::span<const at::Tensor> inputs) {
  check_.require_fit(inputs);
  const Retargeting target = find_target(inputs);
  std::unique_lock lock(mutex_);
  if (interpreter_->target() != target) retarget(target);
  const auto rewrites = RewriteScope::active();
  const bool compiles = rewrites && rewrites->has(Rewrite::Phase::Kernel);
  const bool fuses = compiles && target.device.is_cpu();
  if (fuses && !compiled_) {
    compiled_ = std::make_shared<const Interpreter>(
        std::make_shared<const Graph>(compiled(*graph_)), target, trusted_namespaces_);
  }
  const auto interpreter = fuses ? compiled_ : interpreter_;
  Values values;
  values.reserve(inputs_.size());
  auto given = inputs.begin();
  for (const auto& [kind, tensor] : inputs_) {
    if (kind == Role::UserInteger) {
      values.emplace_back((given++)->item<int64_t>());
    } else {
      values.emplace_back(kind == Role::UserTensor ? *given++ : tensor);
    }
  }
  if (compiles && !fuses) {
    values = captured().run(std::move(values));
  } else {
    lock.unlock();
    values = interpreter->run(std::move(values));
  }

  std::vector<at::Tensor> outputs;
  for (const c10::IValue& value : values) {
    at::Tensor& output = outputs.emplace_back(value.isTensor() ? value.toTensor() : at::Tensor());
    if (value.isScalar()) output = at::full({}, value.toScalar());
    if (target.narrows() && output.defined() && output.scalar_type() == target.recorded_dtype)
      output = output.to(target.dtype);
  }
  return outputs;
}

}  // namespace accel::detail
