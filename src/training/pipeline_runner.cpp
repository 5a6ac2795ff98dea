#include "training/pipeline_runner.hpp"

#include <accel/detail/codec.hpp>

#include <ATen/Functions.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>

#include "parallel/traced_call.hpp"
#include "state/random_streams.hpp"
#include "torch_internals/loss_graph.hpp"
#include "torch_internals/split_backward.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

struct MicroBatch {
  StageValue data;
  at::Tensor target;
  double weight = 0;
  /// Empty without a pipeline.
  std::vector<PipelineStage> stages{};
};

std::vector<MicroBatch> split_batch(const PipelineCall& call, int64_t most) {
  const int64_t rows = call.target.defined() && call.target.dim() > 0 ? call.target.size(0) : -1;
  for (const at::Tensor& input : tensors_in(call.data)) {
    if (input.defined() && input.dim() > 0 && input.size(0) == rows) continue;
    fail("pipeline_step() divides a batch by its rows, but the data is {} and the target {}",
         describe(input), describe(call.target));
  }
  std::vector<MicroBatch> batches;
  const int64_t parts = std::clamp<int64_t>(rows, 1, most);
  for (int64_t index = 0; index < parts; ++index) {
    const Range own = even_part(rows, parts, index);
    const auto cut = [&](at::Tensor& tensor) { tensor = tensor.narrow(0, own.begin, own.size()); };
    MicroBatch& batch = batches.emplace_back(MicroBatch{call.data, call.target});
    cut(batch.target);
    std::visit(
        [&](auto& data) {
          for (at::Tensor* input : leaves_of(data).tensors) cut(*input);
        },
        batch.data);
    batch.weight =
        call.options.weight ? call.options.weight(batch.target) : static_cast<double>(own.size());
    if (!std::isfinite(batch.weight) || batch.weight < 0)
      fail("a micro-batch has the weight {}, but needs a finite count of 0 or more", batch.weight);
  }
  return batches;
}

// A tensor's dtype, sizes, whether it wants a gradient, and whether it is in host memory.
using TensorOutline = std::tuple<int, std::vector<int64_t>, bool, bool>;
// Whether the value is a vector, and its tensors. An undefined one has no outline.
using ValueOutline = std::tuple<bool, std::vector<std::optional<TensorOutline>>>;

// One call's state between actions.
class ScheduleInterpreter {
 public:
  ScheduleInterpreter(TrainingStep& step, const ForwardMode& mode, const PipelineCall& call,
                      Communicator& ranks)
      : step_(step),
        mode_(mode),
        call_(call),
        ranks_(ranks),
        batches_(split_batch(call, step.settings().model_parallel.micro_batches)) {
    for (const MicroBatch& batch : batches_) total_weight_ += batch.weight;
  }

  [[nodiscard]] int micro_batches() const { return static_cast<int>(batches_.size()); }
  [[nodiscard]] double total_weight() const { return total_weight_; }

  // Collective. Each rank traces every micro-batch, since each may take other branches.
  void find_stages(const ManagedModel& model) {
    is_traced_ = model.stages.empty();
    for (MicroBatch& batch : batches_) {
      batch.stages = model.stages;
      if (!is_traced_) continue;
      const ForwardScope scope(mode_, ForwardScope::Use::Stage);
      TracedCall traced(model.traced, TracedCall::Use::Stages);
      batch.stages = traced.stages_for(call_.forward(batch.data));
    }
  }

  // A model's first call lays out its weights, which must come before any gradient is expected.
  void run_first_forward() {
    const Action first{.kind = Action::Kind::Forward};
    forward(first, slots_[{0, 0}]);
    done_ahead_ = first;
  }

  // `factor` multiplies the batch's loss.
  void run(std::span<const Action> actions, double factor, bool splits_backward) {
    using enum Action::Kind;
    for (const Action& action : actions) {
      if (action == done_ahead_) continue;
      Slot& slot = slots_[{action.stage, action.micro_batch}];
      const int peer = peer_of(action, ranks_.size());
      switch (action.kind) {
        case Forward:
          forward(action, slot);
          break;
        case Backward:
          backward(action, slot, factor, splits_backward);
          break;
        case WeightGradients:
          if (slot.late) step_.run_part([&] { slot.late->run(); });
          break;
        case SendOutput:
          send_output(slot, peer);
          break;
        case ReceiveInput:
          receive_input(slot, peer);
          break;
        case SendGradient:
          send_gradient(slot, peer);
          break;
        case ReceiveGradient:
          receive_gradient(slot, peer);
          break;
      }
    }
    ranks_.finish_sends();
  }

  // Collective.
  at::Tensor mean_loss() {
    const c10::Device device = step_.job().state.device;
    if (ranks_.size() > 1) {
      const int last = ranks_.size() - 1;
      const auto dtype = decode<int>(ranks_.broadcast_bytes(
          loss_.defined() ? encode(static_cast<int>(loss_.scalar_type())) : "", last));
      loss_ = loss_.defined() ? loss_.to(device)
                              : at::empty({}, at::dtype(at::ScalarType(dtype)).device(device));
      ranks_.broadcast(loss_, last);
    }
    return loss_;
  }

 private:
  // One micro-batch on one stage.
  struct Slot {
    StageValue input;
    /// On the last stage, the loss.
    StageValue output;
    std::vector<at::Tensor> output_gradients;
    std::optional<LateWeightGradients> late;
  };

  [[nodiscard]] bool is_last(const Action& action) const {
    return action.stage + 1 >= std::ssize(batches_[action.micro_batch].stages);
  }
  [[nodiscard]] double share_of(const Action& action) const {
    return total_weight_ > 0 ? batches_[action.micro_batch].weight / total_weight_ : 0;
  }

  void forward(const Action& action, Slot& slot) {
    const MicroBatch& batch = batches_[action.micro_batch];
    {
      const StageValue input = action.stage == 0 ? batch.data : writable(slot.input);
      const ForwardScope scope(mode_,
                               is_traced_ ? ForwardScope::Use::Stage : ForwardScope::Use::Call);
      slot.output = batch.stages.empty() ? StageValue(call_.forward(input))
                                         : batch.stages[action.stage].run(input);
      scope.finish();
      auto* output = std::get_if<at::Tensor>(&slot.output);
      if (is_last(action) && output == nullptr)
        fail("a pipeline's last module must return a Tensor");
      if (is_last(action)) scope.widen(leaves_of(*output));
    }
    if (!at::GradMode::is_enabled()) slot.input = {};
    if (!is_last(action)) return;
    const at::Tensor loss = call_.loss(std::get<at::Tensor>(slot.output), batch.target);
    if (!loss.defined() || loss.numel() != 1)
      fail("pipeline_step() needs a loss with one element, but got {}. Take its mean.",
           describe(loss));
    require_weight_if_counted(loss);
    slot.output = loss;
    // A mean over no items is NaN.
    const auto part = share_of(action) > 0 ? loss.detach().squeeze() * share_of(action)
                                           : at::zeros({}, loss.options());
    loss_ = loss_.defined() ? loss_ + part : part;
  }

  // A micro-batch's weight is needed before its loss is known, so it cannot come from the loss.
  void require_weight_if_counted(const at::Tensor& loss) const {
    if (call_.options.weight || (batches_.size() == 1 && !step_.averages_losses())) return;
    const auto targets = count_targets(loss);
    if (!targets || !targets->is_partial) return;
    fail(
        "pipeline_step() weighs micro-batches by their rows, but this cross_entropy ignores some "
        "targets or weighs them by class. Pass {{.weight = f}}, where f(target) is what the loss "
        "divides by.");
  }

  // Autograd forbids writing to a leaf, as an in-place ReLU at a stage's start would.
  static StageValue writable(StageValue value) {
    std::visit(
        [](auto& held) {
          for (at::Tensor* tensor : leaves_of(held).tensors) {
            if (tensor->defined() && tensor->requires_grad()) *tensor = tensor->clone();
          }
        },
        value);
    return value;
  }

  void backward(const Action& action, Slot& slot, double factor, bool splits) {
    const auto outputs = trained_in(std::exchange(slot.output, {}));
    const auto gradients = std::exchange(slot.output_gradients, {});
    if (splits) slot.late.emplace(outputs, trained_in(slot.input));
    step_.run_part([&] {
      if (outputs.empty()) return;
      if (is_last(action)) return step_.run_backward(outputs[0], factor * share_of(action), splits);
      torch::autograd::backward(outputs, gradients, /*retain_graph=*/splits);
    });
  }

  static std::vector<at::Tensor> trained_in(const StageValue& value) {
    auto tensors = tensors_in(value);
    std::erase_if(tensors, [](const auto& one) { return !one.defined() || !one.requires_grad(); });
    return tensors;
  }

  void send_output(Slot& slot, int peer) {
    const auto tensors = tensors_in(slot.output);
    ValueOutline outline{slot.output.index() == 1, {}};
    for (const at::Tensor& tensor : tensors) {
      auto& described = std::get<1>(outline).emplace_back();
      if (!tensor.defined()) continue;
      described = {static_cast<int>(tensor.scalar_type()), tensor.sizes().vec(),
                   tensor.requires_grad(), tensor.is_cpu()};
    }
    ranks_.start_send_bytes(encode(outline), peer);
    for (const at::Tensor& tensor : tensors) {
      if (tensor.defined()) ranks_.start_send(tensor.detach().contiguous(), peer);
    }
    if (!at::GradMode::is_enabled()) slot.output = {};
  }

  void receive_input(Slot& slot, int peer) {
    const auto [is_vector, outlines] = decode<ValueOutline>(ranks_.receive_bytes(peer));
    std::vector<at::Tensor> tensors(outlines.size());
    for (size_t index = 0; index < outlines.size(); ++index) {
      const auto& outline = outlines[index];
      if (!outline) continue;
      const auto& [dtype, sizes, is_trained, is_on_cpu] = *outline;
      const c10::Device device = is_on_cpu ? at::kCPU : step_.job().state.device;
      tensors[index] = at::empty(sizes, at::dtype(at::ScalarType(dtype)).device(device));
      ranks_.receive(tensors[index], peer);
      tensors[index].requires_grad_(is_trained);
    }
    slot.input = is_vector ? StageValue(tensors) : StageValue(tensors.at(0));
  }

  void send_gradient(Slot& slot, int peer) {
    for (const at::Tensor& input : trained_in(std::exchange(slot.input, {}))) {
      const at::Tensor& gradient = input.grad();
      ranks_.start_send(gradient.defined() ? gradient.contiguous() : at::zeros_like(input), peer);
    }
  }

  void receive_gradient(Slot& slot, int peer) {
    for (const at::Tensor& output : trained_in(slot.output)) {
      const auto gradient = at::empty(output.sizes(), output.options());
      ranks_.receive(slot.output_gradients.emplace_back(gradient), peer);
    }
  }

  TrainingStep& step_;
  const ForwardMode& mode_;
  const PipelineCall& call_;
  bool is_traced_ = false;
  Communicator& ranks_;
  std::vector<MicroBatch> batches_;
  double total_weight_ = 0;
  std::map<std::pair<int, int>, Slot> slots_;
  std::optional<Action> done_ahead_;
  at::Tensor loss_;
};

}  // namespace

at::Tensor PipelineRunner::run(TrainingStep& step, const ForwardMode& mode, ManagedModel& model,
                               const PipelineCall& call, const BatchInHand& batch) {
  if (!call.loss) fail("pipeline_step() needs a loss function");
  const ModelParallelSettings& settings = step.settings().model_parallel;
  const bool has_stages =
      !model.stages.empty() || (model.traced && model.traced->has_traced_stages());
  const auto alone = make_single_communicator();
  Communicator& ranks = has_stages ? *step.job().groups.pipeline : *alone;
  ScheduleInterpreter interpreter(step, mode, call, ranks);
  const PipelineShape shape{
      .order = has_stages ? settings.schedule : PipelineSchedule::OneFOneB,
      .ranks = ranks.size(),
      .stages_per_rank = has_stages ? static_cast<int>(settings.stages_per_rank) : 1,
      .micro_batches = interpreter.micro_batches(),
      .trains = at::GradMode::is_enabled(),
      .buffers_sends = ranks.buffers_sends()};
  if (has_stages) {
    // The target's values stand for the batch, where reading them does not wait for a GPU.
    const bool compares = call.target.is_cpu() || step.settings().debug;
    step.job().groups.model->require_same(
        fmt::format("pipeline_step(), {} on the targets {} with the digest {:016x}",
                    shape.trains ? "training" : "evaluating", describe(call.target),
                    compares ? digest(call.target) : 0),
        "Ranks that divide a model must get the same batch, as a prepared DataLoader gives it.");
    interpreter.find_stages(model);
  } else if (shape.trains && model.traced && model.traced->awaits_layout()) {
    interpreter.run_first_forward();
  }
  if (shape_ != shape) actions_ = plan_schedule(shape)[ranks.rank()];
  shape_ = shape;

  // The loss's factor is settled before any forward, and alike on stages without BatchNorm.
  if (step.settings().sync_batch_norm && step.batch_group()->ranks->size() > 1)
    step.batch_group()->has_mixed = true;
  const RandomScope own_numbers(RandomScope::Kind::Stage);
  if (shape.trains) {
    step.backward_in_parts(
        call.options.weight ? std::optional(interpreter.total_weight()) : std::nullopt, batch,
        has_stages,
        [&](double factor) { interpreter.run(actions_, factor, shape.splits_backward()); });
  } else {
    interpreter.run(actions_, 0, /*splits_backward=*/false);
  }
  return interpreter.mean_loss();
}

}  // namespace accel::detail
