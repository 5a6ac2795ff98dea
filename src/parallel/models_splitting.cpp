// The part of `Models` that waits for a trace to split a model, and checks that each size above 1
// has split one.
#include <algorithm>

#include "parallel/models.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/autograd.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {

bool Models::needs_traced_splits(const Splits& own) const {
  return (job_.groups.tensor->size() > 1 && !has_untraced_cuts_) ||
         (job_.groups.pipeline->size() > 1 && !has_pipelined_a_model_ && own.split_points.empty());
}

// Until then each rank has the whole model, which can be loaded, saved and edited as usual.
void Models::await_first_call(ManagedModel& model, Splits splits) {
  const ModelTensors tensors = model.tensors;
  std::unordered_set<void*> weights;
  std::unordered_set<void*> may_cut;
  const auto kept_whole = find_uncuttable(tensors);
  for (const auto& [name, weight] : tensors.parameters) {
    if (!is_new(weight)) continue;
    weights.insert(identity(weight));
    if (job_.groups.tensor->size() > 1 && !has_untraced_cuts_ &&
        !kept_whole.contains(identity(weight)))
      may_cut.insert(identity(weight));
  }
  ModelPlan plan =
      planner_.plan(tensors, [&](const at::Tensor& weight) { return is_new(weight); }, {});
  plan.units.clear();
  plan.low_precision.clear();
  apply(model, tensors, plan, tensors.buffers());

  const auto place = [this, &model](const std::unordered_set<void*>& chosen, Splits found) {
    const WithoutInterceptors unseen;
    const c10::InferenceMode outlives_inference(false);
    const auto plain = suspend_autocast(job_.state.device.type());
    const auto is_chosen = [&](const at::Tensor& weight) {
      return chosen.contains(identity(weight));
    };
    const ModelTensors present = model.tensors;
    lay_out(model, present, planner_.plan(present, is_chosen, std::move(found)), {});
    after_layout();
  };
  model.traced->await_layout(std::move(weights), std::move(may_cut), std::move(splits), place);
}

void Models::stop_waiting(const ManagedModel* except, const at::Tensor& loss) const {
  for (const auto& model : all()) {
    TracedModel* traced = model->traced.get();
    if (model.get() == except || traced == nullptr || !traced->awaits_layout()) continue;
    const auto is_own = [&](const at::Tensor& leaf) { return traced->awaits(leaf); };
    loss.defined() && has_leaf(loss, is_own) ? traced->leave_rest() : traced->place_rest();
  }
}

bool Models::may_recompute_nothing() const {
  return recomputes_in_stages_ || std::ranges::any_of(all(), [](const auto& model) {
           return model->traced && model->traced->has_given_up();
         });
}

void Models::require_some_split() const {
  if (serials_ == 0) return;
  const ModelParallelSettings& sizes = settings_.model_parallel;
  planner_.patterns().require_all_matched();
  if (sizes.tensor_size > 1 && !has_cut_a_model_) {
    fail(
        "tp_size is {}, but no prepared model has a layer to split. Call the model that prepare() "
        "returned, as model(x). --print_plan true tells why each layer stays whole.",
        sizes.tensor_size);
  }
  if (sizes.pipeline_size > 1 && !has_pipelined_a_model_) {
    fail(
        "pp_size is {}, but no prepared model has stages. Train by pipeline_step(), with a model "
        "of {} modules or more.",
        sizes.pipeline_size, sizes.pipeline_size * sizes.stages_per_rank);
  }
}

void Models::require_divided_sequence() {
  const ModelParallelSettings& sizes = settings_.model_parallel;
  if (serials_ == 0 || sizes.sequence_ranks() == 1 || has_divided_a_sequence_) return;
  const bool is_divided = std::ranges::any_of(
      all(), [](const auto& model) { return model->traced->has_divided_sequence(); });
  // A stage may have no attention, and one data-parallel rank's batch may be short.
  job_.world->require_same("backward(), after the first call of a model");
  has_divided_a_sequence_ = job_.world->all_reduce_number(is_divided ? 1 : 0, ReduceOp::Max) > 0;
  if (has_divided_a_sequence_) return;
  fail(
      "{} is {}, but no prepared model has run an attention over {} positions or more. Call the "
      "model that prepare() returned, as model(x).",
      sizes.sequence_key(), sizes.sequence_ranks(), 2 * sizes.sequence_ranks());
}

}  // namespace accel::detail
