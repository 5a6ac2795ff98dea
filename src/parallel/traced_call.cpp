#include "parallel/traced_call.hpp"

#include <algorithm>

#include "parallel/tensor/tensor_plan.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"
#include "tuning/adapter.hpp"

namespace accel::detail {
namespace {

// Counters and masks are left out, so that code can branch on them without ending the graph.
StateNames name_state(const ModelTensors& model) {
  StateNames names;
  for (const auto& [name, weight] : model.parameters) names.try_emplace(identity(weight), name);
  for (const auto& [name, buffer] : model.buffers()) {
    if (buffer.is_floating_point()) names.try_emplace(identity(buffer), name);
  }
  return names;
}

[[noreturn]] void refuse_stages(const Trace& trace) {
  fail(
      "pp_size cannot cut this model into stages, since its forward() {}. Do that in the loss "
      "function, or list the stages in an accel::Pipeline.",
      trace.interruption.value_or("ends early"));
}

}  // namespace

// A stage runs on one rank, so under a pipeline there is no order of random draws to keep.
TracedCall::TracedCall(std::shared_ptr<TracedModel> model, Use use)
    : model_(std::move(model)),
      use_(use),
      state_(name_state(model_->tensors())),
      recorder_(*this, {.state = state_,
                        .forms = model_->forms(),
                        .device = model_->store().job().state.device.type(),
                        .records_draws = use == Use::Whole}) {
  show_whole();
}

TracedCall::~TracedCall() { show_slices(); }

void TracedCall::show_whole() {
  const WithoutInterceptors unseen;
  const ModelTensors& tensors = model_->tensors();
  for (const auto& [name, tensor] : tensors.parameters) {
    // The adapter acts only when the graph runs, but the layer's result must ask for a gradient
    // now.
    if (!tensor.requires_grad() && LoraLayer::of(tensor))
      frozen_.push_back(tensor.set_requires_grad(true));
    const Weight* weight = model_->store().find(tensor);
    if (weight == nullptr || tensor.sizes() == weight->layout().sizes || !weight->layout().cut)
      continue;
    const auto guard = std::make_shared<StorageGuard>(
        fmt::format("the model's forward() reads or writes the values of {} in a way that cannot "
                    "be traced, but tp_size has cut that weight. Keep it whole by tp_plan.",
                    name));
    const Layout& layout = weight->layout();
    disguises_.emplace_back(tensor,
                            guard->make_tensor(layout.sizes, layout.strides, tensor.options()));
  }
  if (disguises_.empty() || tensors.module == nullptr) return;
  for (auto* place : find_layer_groups(*tensors.module)) {
    if (*place) groups_.emplace_back(place, std::exchange(*place, {}));
  }
}

void TracedCall::show_slices() {
  disguises_.clear();
  for (const at::Tensor& weight : std::exchange(frozen_, {})) weight.set_requires_grad(false);
  for (auto& [place, group] : std::exchange(groups_, {})) *place = std::move(group);
}

Values TracedCall::run(Trace& trace) {
  if (use_ == Use::Stages) refuse_stages(trace);
  show_slices();
  Values outputs = model_->run(trace);
  if (trace.interruption && goes_on()) show_whole();
  return outputs;
}

void TracedCall::finish() {
  recorder_.finish();
  show_slices();
  model_->place_rest();
}

std::vector<PipelineStage> TracedCall::stages_for(const at::Tensor& result) {
  Trace trace = recorder_.take(result);
  if (trace.interruption) refuse_stages(trace);
  show_slices();
  const WithoutInterceptors unseen;
  return model_->cut_into_stages(std::move(trace));
}

}  // namespace accel::detail
