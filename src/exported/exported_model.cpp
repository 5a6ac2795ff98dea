#include <accel/exported_model.hpp>
#include <accel/tensor_parallel.hpp>

#include <fmt/ranges.h>

#include "base/text.hpp"
#include "exported/module_tree.hpp"
#include "exported/state.hpp"
#include "graph/modes.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"
#include "weights/deferred_init.hpp"

namespace accel {
namespace detail {

namespace {

ExportedProgram open_program(const Path& file) {
  return read_exported_program(std::make_shared<const InputFile>(file));
}

void naming_the_file(const Path& file, const std::function<void()>& work) try {
  work();
} catch (const Damage&) {
  throw;
} catch (const Error& error) {
  fail("cannot run {}: {}.", shown(file), without_label(error.what()));
} catch (const c10::Error& error) {
  throw Damage(
      fmt::format("cannot read {}: {}", shown(file), printable(error.what_without_backtrace())));
}

void make_runners(ExportedState& state, const TensorsByName& tensors,
                  const TensorsByName& constants) {
  const ExportedProgram& program = state.program;
  const auto& trusted = state.options.trusted_namespaces;
  state.training =
      std::make_unique<ProgramRunner>(program, program.graph, tensors, constants, trusted);
  if (!state.options.allow_eval_mode) state.lost_training = find_lost_training(program.graph);
  if (!state.options.eval_program.empty()) return;
  std::vector<std::string> buffers;
  for (const ProgramInput& input : program.inputs) {
    using enum ProgramInput::Kind;
    buffers.push_back(input.kind == Buffer || input.kind == UnsavedBuffer ? input.name : "");
  }
  auto [graph, doubt] = for_evaluation(program.graph, buffers);
  state.evaluation =
      std::make_unique<ProgramRunner>(program, std::move(graph), tensors, constants, trusted);
  state.doubt_in_evaluation = std::move(doubt);
}

}  // namespace

ExportedState& state_of(const ExportedModelImpl& model) { return *model.state_; }

std::vector<at::Tensor> run_exported(const ExportedModelImpl& model,
                                     std::span<const at::Tensor> inputs,
                                     std::vector<std::string> split_points, size_t stage) {
  const ExportedState& state = state_of(model);
  if (!model.is_training() && state.doubt_in_evaluation) {
    fail(
        "eval() cannot tell what {} does in evaluation mode, since it {}. Export the model once "
        "more "
        "after model.eval(), and pass that file as the option eval_program.",
        shown(state.file), *state.doubt_in_evaluation);
  }
  if (model.is_training() && state.lost_training && at::GradMode::is_enabled() &&
      std::ranges::any_of(model.parameters(), &at::Tensor::requires_grad)) {
    fail(
        "{} was exported in evaluation mode, so it would train without its dropout or batch "
        "statistics ({}). Call model.train() before torch.export.export: from_pretrained() returns "
        "a model in evaluation mode. If this is meant, set the option allow_eval_mode.",
        shown(state.file), state.lost_training.value_or(""));
  }
  return (model.is_training() ? state.training : state.evaluation)
      ->run(inputs, {.is_sliced = state.group != nullptr,
                     .split_points = std::move(split_points),
                     .stage = stage});
}

}  // namespace detail

using detail::fail;

ExportedModelImpl::ExportedModelImpl(const std::filesystem::path& file,
                                     const ExportedModelOptions& options)
    : ExportedModelImpl(std::make_shared<detail::ExportedState>(detail::ExportedState{
          .file = file, .options = options, .program = detail::open_program(file)})) {}

ExportedModelImpl::ExportedModelImpl(std::shared_ptr<detail::ExportedState> state)
    : ExportedModule(class_of(state->program, "")), state_(std::move(state)) {
  detail::TensorsByName tensors;
  detail::naming_the_file(state_->file, [&] {
    const auto constants = make_tensors(state_->program.archive, state_->program.constants);
    tensors = build_module_tree(*this, state_->program, constants);
    detail::make_runners(*state_, tensors, constants);
  });
  detail::ModuleClasses classes = std::move(state_->program.classes);
  state_->program = {};
  state_->program.classes = std::move(classes);
  const detail::Path& second = state_->options.eval_program;
  if (second.empty()) return;
  const detail::ExportedProgram program = detail::open_program(second);
  detail::naming_the_file(second, [&] {
    state_->evaluation = std::make_unique<detail::ProgramRunner>(
        program, program.graph, tensors, make_tensors(program.archive, program.constants),
        state_->options.trusted_namespaces);
  });
}

const std::vector<std::string>& ExportedModelImpl::input_names() const {
  return (is_training() ? state_->training : state_->evaluation)->input_names();
}

// NOLINTNEXTLINE(*-function-const): it updates the model's buffers.
std::vector<at::Tensor> ExportedModelImpl::forward_all(const std::vector<at::Tensor>& inputs) {
  return run_exported(*this, inputs);
}

void ExportedModelImpl::save(torch::serialize::OutputArchive& archive) const {
  if (state_->group) detail::refuse_archive_of_slices();
  Module::save(archive);
}

void ExportedModelImpl::load(torch::serialize::InputArchive& archive) {
  if (state_->group) detail::refuse_archive_of_slices();
  Module::load(archive);
}

std::vector<at::Tensor> ExportedModelImpl::forward_all(const NamedInputs& inputs) {
  const auto& names = input_names();
  std::vector<at::Tensor> ordered(names.size());
  for (const auto& [name, tensor] : inputs) {
    // An export writes its inputs' names in lower case.
    const auto found = std::ranges::find(names, detail::lower_case(name));
    if (found == names.end()) {
      fail("the exported model has no input {}. Its inputs are: {}", detail::printable(name),
           detail::printable(fmt::format("{}", fmt::join(names, ", "))));
    }
    ordered[found - names.begin()] = tensor;
  }
  return forward_all(ordered);
}

at::Tensor ExportedModelImpl::first_of(const std::vector<at::Tensor>& outputs) {
  if (outputs.empty()) fail("the exported model has no output");
  return outputs[0];
}

void ExportedModelImpl::to(torch::Device device, torch::Dtype dtype, bool /*non_blocking*/) {
  convert(device, dtype);
}
void ExportedModelImpl::to(torch::Dtype dtype, bool /*non_blocking*/) { convert({}, dtype); }
void ExportedModelImpl::to(torch::Device device, bool /*non_blocking*/) { convert(device, {}); }

void ExportedModelImpl::convert(std::optional<torch::Device> device,
                                std::optional<torch::Dtype> dtype) {
  if (dtype && !at::isFloatingType(*dtype))
    fail("to() takes a floating dtype, not {}", detail::dtype_name(*dtype));
  const at::NoGradGuard no_gradients;
  for (const auto& tensors : {parameters(), buffers()}) {
    for (const at::Tensor& tensor : tensors) {
      const auto options =
          at::device(device.value_or(tensor.device()))
              .dtype(dtype && tensor.is_floating_point() ? *dtype : tensor.scalar_type());
      if (options.device() == tensor.device() && options.dtype() == tensor.dtype()) continue;
      std::optional<detail::DeferredInitScope> stays_unread;
      if (detail::guard_of(tensor) && options.device().is_cpu()) stays_unread.emplace();
      detail::replace_data(tensor, detail::untracked(tensor).to(options));
      if (tensor.grad().defined()) tensor.mutable_grad() = tensor.grad().to(options);
    }
  }
}

}  // namespace accel
