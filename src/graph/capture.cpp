#include "graph/capture.hpp"

#include <ATen/Functions.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/report.hpp"
#include "base/text.hpp"
#include "device/gpus.hpp"
#include "rewrite/rewrite.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/autograd.hpp"
#include "torch_internals/interception.hpp"
#include "torch_internals/streams.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {

using torch::autograd::variable_list;

/// A forward and a backward, and the tensors at whose addresses they work.
struct CapturedCall {
  explicit CapturedCall(c10::Device device)
      : main(current_stream(device)), side(make_side_stream(device)) {}
  CapturedCall(const CapturedCall&) = delete;
  CapturedCall& operator=(const CapturedCall&) = delete;
  // Its memory goes back to the side stream, and a replay may still be running.
  ~CapturedCall() {
    try {
      mark(main).block(side);
    } catch (const c10::Error& error) {
      warn(error.what_without_backtrace());
    }
  }

  /// It is replayed on the first stream, and captured on the second.
  c10::Stream main;
  c10::Stream side;
  /// Aliases of the state, and copies of the other tensors, as leaves of their own.
  variable_list inputs;
  variable_list outputs;
  /// The backward starts from the first output that needs a gradient.
  size_t root = 0;
  at::Tensor root_gradient;
  variable_list gradients;
  std::unique_ptr<GpuRecording> forward;
  std::unique_ptr<GpuRecording> backward;
  /// Saved by each replay, so it has other holders while a backward may still need the activations.
  at::Tensor claim = at::empty({0});

  /// One for each input. The graph is kept, since a replay fills its saved tensors anew.
  [[nodiscard]] variable_list differentiate(const variable_list& from,
                                            const variable_list& given) const {
    variable_list wanted;
    std::ranges::copy_if(inputs, std::back_inserter(wanted), &at::Tensor::requires_grad);
    const c10::AutogradState state = c10::AutogradState::get_tls_state();
    const auto restore = c10::make_scope_exit([&] { c10::AutogradState::set_tls_state(state); });
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    const auto found = torch::autograd::grad(from, wanted, given, /*retain_graph=*/true,
                                             /*create_graph=*/false, /*allow_unused=*/true);
    variable_list all;
    auto next = found.begin();
    for (const at::Tensor& input : inputs)
      all.push_back(input.requires_grad() ? *next++ : at::Tensor());
    return all;
  }
};

namespace {

// The calls before a capture load kernels and tune cuDNN, which a capture cannot.
constexpr int calls_before_capture = 2;
// Shapes that change in runs, as in length buckets, would otherwise be captured without end.
constexpr int most_captures = 4;
// A kernel that writes this much takes longer than its launch. A capture then gains nothing, but
// still costs memory and the overlap of reductions.
constexpr size_t bytes_that_hide_a_launch = size_t{8} << 20;

bool is_state(const Graph& graph, size_t input) {
  return graph.values[graph.inputs[input].index].is_state;
}

variable_list copies_of(variable_list tensors) {
  for (at::Tensor& tensor : tensors) tensor = tensor.defined() ? tensor.detach().clone() : tensor;
  return tensors;
}

struct CapturedCallHolder final : torch::CustomClassHolder {
  std::shared_ptr<CapturedCall> call;
};

// The name tells `has_rows_only_from` that it makes rows.
struct ReplayedProductKernelNode : torch::autograd::Function<ReplayedProductKernelNode> {
  static variable_list forward(torch::autograd::AutogradContext* context, at::TensorList inputs,
                               const std::shared_ptr<CapturedCall>& call) {
    // The weights are saved only so that autograd notices a change before backward.
    variable_list saved{call->claim};
    for (size_t index = 0; index < inputs.size(); ++index) {
      if (!call->inputs[index].is_alias_of(inputs[index])) {
        untracked(call->inputs[index]).copy_(inputs[index]);
      } else if (inputs[index].requires_grad()) {
        saved.push_back(inputs[index]);
      }
    }
    call->forward->replay();
    variable_list outputs = copies_of(call->outputs);
    variable_list constant;
    for (size_t index = 0; index < outputs.size(); ++index) {
      if (!call->outputs[index].requires_grad()) constant.push_back(outputs[index]);
    }
    context->mark_non_differentiable(constant);
    context->set_materialize_grads(false);
    context->save_for_backward(std::move(saved));
    auto holder = c10::make_intrusive<CapturedCallHolder>();
    holder->call = call;
    context->saved_data["call"] = c10::IValue::make_capsule(std::move(holder));
    return outputs;
  }

  static variable_list backward(torch::autograd::AutogradContext* context,
                                const variable_list& gradients) {
    if (at::GradMode::is_enabled())
      fail(
          "backward with create_graph cannot pass through a model that compile has captured on a "
          "GPU. Set compile to false.");
    static_cast<void>(context->get_saved_variables());
    const CapturedCall& call =
        *static_cast<const CapturedCallHolder&>(*context->saved_data["call"].toCapsule()).call;
    variable_list from;
    variable_list given;
    for (size_t index = 0; index < gradients.size(); ++index) {
      if (!gradients[index].defined() || !call.outputs[index].requires_grad()) continue;
      from.push_back(call.outputs[index]);
      given.push_back(gradients[index]);
    }
    variable_list results;
    if (from.size() == 1 && gradients[call.root].defined()) {
      call.root_gradient.copy_(given[0]);
      call.backward->replay();
      results = copies_of(call.gradients);
    } else if (!from.empty()) {
      results = call.differentiate(from, given);
      for (const at::Tensor& result : results) {
        if (result.defined()) record_use(result, call.main);
      }
    }
    results.resize(call.inputs.size() + 1);
    return results;
  }
};

// Throws LibTorch's error if the call cannot be captured.
std::shared_ptr<CapturedCall> capture(const Interpreter& interpreter, Values inputs) {
  const c10::Device device = interpreter.target().device;
  auto call = std::make_shared<CapturedCall>(device);
  std::vector<WriteWatch> copies;
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (!inputs[index].isTensor() || !inputs[index].toTensor().defined()) continue;
    const at::Tensor given = inputs[index].toTensor();
    const bool stays = is_state(interpreter.graph(), index);
    const at::Tensor own = stays ? untracked(given) : untracked(given).clone();
    if (!stays) copies.emplace_back(own);
    inputs[index] = call->inputs.emplace_back(own.set_requires_grad(given.requires_grad()));
  }
  const c10::Stream main = call->main;
  const c10::Stream side = call->side;
  mark(main).block(side);
  const auto join = c10::make_scope_exit([&] { mark(side).block(main); });
  const c10::StreamGuard on_side(side);
  call->forward = gpus()->record(nullptr, [&] {
    // A scope empties autocast's cache at both ends, so each cast of a weight is recorded once.
    const AutocastScope own_casts(AutocastState::current(device.type()));
    for (const c10::IValue& output : interpreter.run(std::move(inputs))) {
      TORCH_CHECK(output.isTensor() && output.toTensor().device() == device,
                  "an output is not a tensor on the GPU");
      call->outputs.push_back(output.toTensor());
    }
  });
  TORCH_CHECK(std::ranges::none_of(copies, &WriteWatch::was_written), "it writes to an input");
  // A replay returns copies, so a write to one would not reach the other.
  std::unordered_set<const void*> storages;
  for (const at::Tensor& input : call->inputs) storages.insert(storage_identity(input));
  for (const at::Tensor& output : call->outputs) {
    TORCH_CHECK(storages.insert(storage_identity(output)).second,
                "an output shares its memory with another, or with an input");
  }
  call->root =
      std::ranges::find_if(call->outputs, &at::Tensor::requires_grad) - call->outputs.begin();
  TORCH_CHECK(call->root < call->outputs.size(), "no output needs a gradient");
  call->root_gradient = at::zeros_like(call->outputs[call->root]);
  const auto plain = suspend_autocast(device.type());
  call->backward = gpus()->record(call->forward.get(), [&] {
    call->gradients = call->differentiate({call->outputs[call->root]}, {call->root_gradient});
  });
  return call;
}

void for_each_node(const Graph& graph, const std::function<void(const Node&)>& visit) {
  for (const Node& node : graph.nodes) {
    visit(node);
    for (const auto& [name, argument] : node.inputs) {
      if (const auto* inner = argument.as<Argument::Subgraph>()) for_each_node(**inner, visit);
    }
  }
}

// `index` has the tag for the sake of boolean masks. With those, the capture fails.
bool makes_host_wait(const Node& node) {
  const auto handle = find_operator(node.target);
  if (!handle)
    return node.target.find("::") != std::string::npos &&
           !node.target.starts_with("higher_order::wrap_");
  return handle->hasTag(at::Tag::data_dependent_output) || node.target == "aten::where" ||
         (handle->hasTag(at::Tag::dynamic_output_shape) && node.target != "aten::index.Tensor");
}

std::optional<std::string> find_obstacle_in(const Graph& graph) {
  const auto rewrites = RewriteScope::active();
  std::optional<std::string> obstacle;
  for_each_node(graph, [&](const Node& node) {
    if (makes_host_wait(node))
      obstacle = fmt::format("its call of {} waits for the GPU", printable(node.target));
    if (node.target == "aten::batch_norm" && rewrites && rewrites->has(Rewrite::Phase::Exchange))
      obstacle = "its BatchNorm is synchronised";
  });
  return obstacle;
}

std::optional<std::string> find_obstacle_in(const Values& inputs, c10::Device device) {
  if (SavedTensorScope::is_active()) return "it is recomputed";
  if (const auto rewrites = RewriteScope::active(); rewrites && rewrites->looks_up_weights())
    return "the process uses an adapter, qat, fp8 or amp_black_weights";
  for (const c10::IValue& input : inputs) {
    if (input.isGenerator()) return "it draws from a generator of its own";
    if (!input.isTensor() || !input.toTensor().defined()) continue;
    const at::Tensor& tensor = input.toTensor();
    if (is_intercepted(tensor)) return "its weights are sharded, or kept in low precision";
    if (tensor.device() != device || tensor.layout() != at::kStrided)
      return "one of its tensors is sparse, or not on the GPU";
  }
  return std::nullopt;
}

}  // namespace

GpuCapture::Signature GpuCapture::signature_of(
    const std::shared_ptr<const Interpreter>& interpreter, const Values& inputs) {
  const c10::Device device = interpreter->target().device;
  const auto autocast = AutocastState::current(device.type());
  std::vector<int64_t> numbers{current_stream(device).id(),
                               autocast.enabled ? static_cast<int64_t>(autocast.dtype) : -1};
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (inputs[index].isInt()) numbers.push_back(inputs[index].toInt());
    if (!inputs[index].isTensor() || !inputs[index].toTensor().defined()) continue;
    const at::Tensor& tensor = inputs[index].toTensor();
    const bool stays = is_state(interpreter->graph(), index);
    numbers.insert(numbers.end(),
                   {static_cast<int64_t>(tensor.scalar_type()), tensor.requires_grad() ? 1 : 0,
                    stays ? std::bit_cast<intptr_t>(tensor.const_data_ptr()) : 0});
    for (const auto sizes : {tensor.sizes(), tensor.strides()})
      numbers.insert(numbers.end(), sizes.begin(), sizes.end());
  }
  return {.interpreter = interpreter, .numbers = std::move(numbers)};
}

void GpuCapture::give_up(std::string_view reason) {
  if (std::exchange(has_given_up_, true)) return;
  OneTimeWarning()(fmt::format("compile makes no CUDA graph of a model, since {}", reason));
}

Values GpuCapture::rehearse(const Interpreter& interpreter, Values inputs) {
  size_t bytes = 0;
  const auto note = [&](const at::Tensor& result) {
    if (result.device() != interpreter.target().device || result.layout() != at::kStrided) {
      give_up("it computes a tensor that is sparse, or not on the GPU");
    } else if (!result.is_view()) {
      bytes += result.nbytes();
    }
  };
  Values outputs = interpreter.run(std::move(inputs), [&](const Values& results) {
    for (const c10::IValue& result : results) for_each_tensor(result, note);
  });
  if (bytes >= bytes_that_hide_a_launch * interpreter.graph().nodes.size())
    give_up("its kernels are so large that it would gain nothing");
  return outputs;
}

void GpuCapture::replace_capture(const Values& inputs) try {
  ++captures_;
  captured_.reset();
  captured_ = capture(*last_.interpreter, inputs);
  captured_signature_ = last_;
} catch (const c10::Error& error) {
  give_up(printable(split(error.what_without_backtrace(), '\n').at(0)));
}

Values GpuCapture::run(const std::shared_ptr<const Interpreter>& interpreter, Values inputs) {
  variable_list tensors;
  for (const c10::IValue& input : inputs) {
    if (input.isTensor() && input.toTensor().defined()) tensors.push_back(input.toTensor());
  }
  const bool trains =
      at::GradMode::is_enabled() && std::ranges::any_of(tensors, &at::Tensor::requires_grad);
  if (!trains || has_given_up_) return interpreter->run(std::move(inputs));
  auto obstacle = find_obstacle_in(inputs, interpreter->target().device);
  if (!obstacle && interpreter != last_.interpreter)
    obstacle = find_obstacle_in(interpreter->graph());
  if (obstacle) {
    give_up(*obstacle);
    return interpreter->run(std::move(inputs));
  }
  Signature signature = signature_of(interpreter, inputs);
  repeats_ = signature == last_ ? repeats_ + 1 : 0;
  last_ = std::move(signature);
  if (last_ != captured_signature_ && captures_ < most_captures) {
    if (repeats_ == calls_before_capture - 1) return rehearse(*interpreter, std::move(inputs));
    if (repeats_ == calls_before_capture) replace_capture(inputs);
  }
  if (!captured_ || last_ != captured_signature_ || captured_->claim.use_count() > 1)
    return interpreter->run(std::move(inputs));
  const variable_list outputs =
      ReplayedProductKernelNode::apply(at::TensorList(tensors), captured_);
  return {outputs.begin(), outputs.end()};
}

}  // namespace accel::detail
