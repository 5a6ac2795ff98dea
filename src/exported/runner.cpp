#include "exported/runner.hpp"

#include <ATen/Functions.h>

#include "base/text.hpp"
#include "graph/fusion.hpp"
#include "graph/parts.hpp"
#include "graph/pattern.hpp"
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

Graph with_state_marked(Graph graph, const ExportedProgram& program) {
  for (size_t index = 0; index < program.inputs.size(); ++index)
    graph.values[graph.inputs[index].index].is_state = program.inputs[index].kind <= Role::Constant;
  return graph;
}

// Only tensors pass between stages. The last one tells which of the others stand for numbers.
std::vector<at::Tensor> pack_for_next_stage(const Values& values) {
  std::vector<at::Tensor> tensors;
  std::vector<int64_t> is_number;
  for (const c10::IValue& value : values) {
    is_number.push_back(value.isScalar() ? 1 : 0);
    at::Tensor& tensor = tensors.emplace_back(value.isTensor() ? value.toTensor() : at::Tensor());
    if (value.isScalar()) tensor = at::scalar_tensor(value.toScalar(), value.toScalar().type());
  }
  tensors.push_back(at::tensor(is_number));
  return tensors;
}

void unpack_from_stage(std::span<const at::Tensor> tensors, Values& values) {
  const auto is_number = tensors.back().accessor<const int64_t, 1>();
  for (int64_t index = 0; index < is_number.size(0); ++index) {
    const at::Tensor& tensor = tensors[index];
    c10::IValue& value = values.emplace_back();
    if (tensor.defined())
      value = is_number[index] != 0 ? c10::IValue(tensor.item()) : c10::IValue(tensor);
  }
}

}  // namespace

ProgramRunner::ProgramRunner(const ExportedProgram& program, Graph graph,
                             const TensorsByName& state, const TensorsByName& constants,
                             std::vector<std::string> trusted_namespaces)
    : graph_(std::make_shared<const Graph>(with_state_marked(std::move(graph), program))),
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

void ProgramRunner::retarget(const Retargeting& target) {
  forms_.clear();
  capture_ = {};
  const c10::InferenceMode outlives_inference(false);
  for (auto& [kind, tensor] : inputs_) {
    const bool moves =
        kind == Role::Constant && (target.recorded_device == "cpu" || tensor.dim() > 0);
    if (moves) tensor = tensor.to(target.device);
  }
  interpreter_ = std::make_shared<const Interpreter>(graph_, target, trusted_namespaces_);
}

std::map<size_t, at::Tensor> ProgramRunner::state() const {
  std::map<size_t, at::Tensor> tensors;
  for (size_t index = 0; index < inputs_.size(); ++index) {
    if (inputs_[index].first <= Role::Constant)
      tensors[graph_->inputs[index].index] = inputs_[index].second;
  }
  return tensors;
}

std::vector<std::vector<at::Tensor>> ProgramRunner::state_of_stages(
    std::span<const std::string> split_points) const {
  const auto all = state();
  std::vector<std::vector<at::Tensor>> used;
  for (const Graph& stage : split_into_stages(*graph_, split_points)) {
    const DataFlow flow(stage);
    auto& own = used.emplace_back();
    auto next = all.begin();
    for (const ValueId input : stage.inputs) {
      if (!stage.values[input.index].is_state) continue;
      if (!flow.users[input.index].empty()) own.push_back(next->second);
      ++next;
    }
  }
  return used;
}

void ProgramRunner::change(GraphChanges changes) {
  const std::scoped_lock lock(mutex_);
  changes_ = std::move(changes);
  kept_memory_.reset();
  forms_.clear();
}

// The order of the passes: tensor parallelism, stages, `compile`, recomputation.
std::shared_ptr<const Interpreter> ProgramRunner::interpreter_for(const GraphForm& form,
                                                                  bool fuses) {
  const bool is_sliced = form.is_sliced && changes_.sliced;
  if (!is_sliced && form.split_points.empty() && !fuses && changes_.recomputed.empty())
    return interpreter_;
  auto& known = forms_[{form, fuses}];
  if (known) return known;
  // Autograd's small nodes outlive a block's freed activations, and leave glibc's heap in pieces
  // that the next block cannot use.
  if (!changes_.recomputed.empty() && !kept_memory_) kept_memory_.emplace();
  Graph graph = is_sliced ? *changes_.sliced : *graph_;
  if (!form.split_points.empty())
    graph = split_into_stages(graph, form.split_points).at(form.stage);
  if (fuses) graph = compiled(graph);
  return known = std::make_shared<const Interpreter>(
             std::make_shared<const Graph>(recompute_modules(graph, changes_.recomputed)),
             interpreter_->target(), trusted_namespaces_);
}

Values ProgramRunner::gather_inputs(std::span<const at::Tensor> inputs, size_t stage) const {
  Values values;
  values.reserve(inputs_.size());
  auto given = inputs.begin();
  for (const auto& [kind, tensor] : inputs_) {
    if (stage > 0 && kind > Role::Constant) continue;
    if (kind == Role::UserInteger) {
      values.emplace_back((given++)->item<int64_t>());
    } else {
      values.emplace_back(kind == Role::UserTensor ? *given++ : tensor);
    }
  }
  if (stage > 0) unpack_from_stage(inputs, values);
  return values;
}

std::vector<at::Tensor> ProgramRunner::run(std::span<const at::Tensor> inputs,
                                           const GraphForm& form) {
  if (form.stage == 0) check_.require_fit(inputs);
  const Retargeting target = find_target(inputs);
  std::unique_lock lock(mutex_);
  if (interpreter_->target() != target) retarget(target);
  const auto rewrites = RewriteScope::active();
  const bool compiles = rewrites && rewrites->has(Rewrite::Phase::Kernel);
  const auto interpreter = interpreter_for(form, /*fuses=*/compiles && target.device.is_cpu());
  Values values = gather_inputs(inputs, form.stage);
  if (compiles && interpreter == interpreter_) {
    values = capture_.run(interpreter, std::move(values));
  } else {
    lock.unlock();
    values = interpreter->run(std::move(values));
  }
  if (form.stage < form.split_points.size()) return pack_for_next_stage(values);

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
