#include "parallel/models.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_set>

#include "base/console.hpp"
#include "base/machine.hpp"
#include "base/report.hpp"
#include "comm/comparison.hpp"
#include "parallel/data/bucket.hpp"
#include "parallel/data/sparse_buffers.hpp"
#include "parallel/plan_report.hpp"
#include "parallel/tensor/exchanges.hpp"
#include "parallel/tensor/slice_guard.hpp"
#include "parallel/tensor/tensor_plan.hpp"
#include "torch_internals/autograd.hpp"
#include "torch_internals/tensors.hpp"
#include "weights/device_move.hpp"
#include "weights/precision.hpp"

namespace accel::detail {
namespace {

// Describes a tensor for the ranks to compare. Throws if accel cannot take it.
std::string checked_signature(std::string_view call, c10::Device device, const std::string& name,
                              const at::Tensor& tensor, bool is_weight) {
  if (is_weight && !tensor.is_leaf()) {
    fail(
        "{} found that {} was computed from another tensor, so it never gets a gradient. Use "
        "Module::to() rather than Tensor::to() on a parameter.",
        call, name);
  }
  const bool is_strided = tensor.layout() == at::kStrided;
  if ((tensor.device() != device && !tensor.is_cpu()) || tensor.is_mkldnn() ||
      (is_weight && !is_strided)) {
    fail("{} needs dense weights, and dense or sparse buffers, on {}, but {} is a {} tensor on {}",
         call, device.str(), name, c10::str(tensor.layout()), tensor.device().str());
  }
  const std::string signature = fmt::format(", {} {}", name, describe(tensor));
  if (!is_strided)
    return signature + c10::str(" ", tensor.layout(), " in ", tensor.sparse_dim(), " dims");
  // Gradients travel in memory order.
  return tensor.is_contiguous() ? signature : signature + c10::str(" strides ", tensor.strides());
}

std::string cuts_signature(const ModelPlan& plan) {
  std::string signature;
  for (const auto& [name, layout] : plan.layouts) {
    if (!layout.is_model_parallel()) continue;
    signature += fmt::format(", {} in parts {} on {}", name, layout.cut.value_or(Cut()).parts,
                             layout.stages);
  }
  return signature;
}

// The tensors that are not among `known`, each once.
NamedTensors new_among(NamedTensors tensors, const NamedTensors& known) {
  std::unordered_set<void*> seen;
  for (const auto& [name, tensor] : known) seen.insert(identity(tensor));
  std::erase_if(tensors,
                [&](const auto& entry) { return !seen.insert(identity(entry.second)).second; });
  return tensors;
}

// Null if the option `compile` acts on the model.
const char* why_not_compiled(const ModelTensors& model, const ModelPlan& plan,
                             const AcceleratorState& state) {
  if (state.device.is_cpu()) {
    const auto is_float32 = [](const auto& entry) {
      return entry.second.scalar_type() == at::kFloat;
    };
    return model.parameters.empty() || std::ranges::any_of(model.parameters, is_float32)
               ? nullptr
               : "has kernels only for float32";
  }
  const bool is_exported = !plan.graphs.empty() && plan.graphs.back().state != nullptr;
  if (std::ranges::any_of(plan.graphs, &GraphPlan::changes_graph) ||
      (!is_exported && state.mesh.data_size() < state.num_processes))
    return "captures no model that is split or recomputed";
  return is_exported || can_replace_engine()
             ? nullptr
             : "cannot trace a model in a process that has loaded Python's torch";
}

}  // namespace

std::vector<at::Tensor> values_of(const NamedTensors& tensors) {
  std::vector<at::Tensor> values(tensors.size());
  std::ranges::transform(tensors, values.begin(), &NamedTensors::value_type::second);
  return values;
}

Models::Models(WeightStore& store, const Settings& settings)
    : store_(store), job_(store.job()), settings_(settings), planner_(store, settings) {}

// NOLINTNEXTLINE(*-exception-escape): it only makes tensors without memory.
Models::~Models() {
  for (const auto& known : models_) {
    if (const auto model = known.lock()) {
      model->rewrites.reset();
      model->traced.reset();
    }
  }
  withdraw_guarded_slices(store_);
}

std::vector<std::shared_ptr<ManagedModel>> Models::all() const {
  std::vector<std::shared_ptr<ManagedModel>> alive;
  for (const auto& known : models_) {
    if (auto model = known.lock()) alive.push_back(std::move(model));
  }
  return alive;
}

// A model takes its weights over from an optimizer that was prepared before it, to lay them out.
bool Models::is_new(const at::Tensor& tensor) const {
  const Weight* weight = store_.find(tensor);
  return weight == nullptr || (store_.may_split() && weight->origin().model == 0);
}

std::shared_ptr<ManagedModel> Models::prepare(const ModelTensors& tensors) {
  std::erase_if(models_, [](const auto& known) { return known.expired(); });
  for (auto& known : all()) {
    if (known->tensors.identity == tensors.identity) return known;
  }
  set_dtypes(tensors);
  // A frozen model beside a pipeline is a teacher or a reference, which the program calls directly.
  const bool is_teacher =
      has_pipelined_a_model_ &&
      std::ranges::none_of(values_of(tensors.parameters), &at::Tensor::requires_grad);
  const auto is_own = [&](const at::Tensor& tensor) { return is_new(tensor); };
  Splits splits = planner_.plan_splits(tensors, is_own, !is_teacher);
  has_untraced_cuts_ = has_untraced_cuts_ || !splits.cuts.empty();

  auto model = std::make_shared<ManagedModel>();
  model->serial = ++serials_;
  model->tensors = tensors;
  const bool is_exported =
      tensors.module != nullptr && tensors.module->as<ExportedModelImpl>() != nullptr;
  const bool waits = !is_exported && !is_teacher && needs_traced_splits(splits);
  const bool recomputes =
      settings_.activation_checkpointing.value_or(!settings_.recompute_modules.empty());
  if (waits || job_.groups.context->size() > 1 ||
      (!is_exported && (recomputes || traces_to_capture(settings_, job_.state)))) {
    model->traced = std::make_shared<TracedModel>(model->tensors, store_, settings_,
                                                  planner_.graph_planner(tensors));
  }
  for (const auto& other : all()) {
    if (other->traced) other->traced->keep_whole(tensors.parameters);
  }
  if (waits) {
    await_first_call(*model, std::move(splits));
  } else {
    if (model->traced && splits.graphs.empty() && splits.cuts.empty())
      splits.graphs.push_back({.recomputed = model->traced->recomputed()});
    model->stages = cut_into_stages(tensors.module, splits.split_points);
    lay_out(*model, tensors, planner_.plan(tensors, is_own, std::move(splits)), tensors.buffers());
  }
  models_.push_back(model);
  if (!needs_traced_splits({})) stop_waiting(nullptr);
  return model;
}

void Models::lay_out(ManagedModel& model, const ModelTensors& tensors, const ModelPlan& plan,
                     NamedTensors buffers) {
  if (const char* reason =
          settings_.compile ? why_not_compiled(tensors, plan, job_.state) : nullptr)
    not_compiled_(fmt::format("a model runs as it is, since compile {}", reason));
  if (settings_.print_plan && job_.state.process_index == 0)
    write_line(stdout, describe_plan(plan, job_.state.mesh));
  apply(model, tensors, plan, std::move(buffers));
  model.is_split = model.is_split || plan.has_cuts() || !plan.split_points.empty();
  has_cut_a_model_ = has_cut_a_model_ || plan.has_cuts();
  if (plan.split_points.empty()) return;
  has_pipelined_a_model_ = true;
  recomputes_in_stages_ = std::ranges::any_of(
      plan.graphs, [](const GraphPlan& graph) { return !graph.recomputed.empty(); });
}

// The order in which a model is changed: stages and tensor cuts, shards, precision, rewrites.
void Models::apply(ManagedModel& model, const ModelTensors& tensors, const ModelPlan& plan,
                   NamedTensors buffers) {
  const std::map<std::string_view, at::Tensor> by_name(tensors.parameters.begin(),
                                                       tensors.parameters.end());
  Intake intake{.call = "prepare(model)", .buffers = std::move(buffers), .model = model.serial};
  for (const auto& [name, layout] : plan.layouts)
    intake.weights.emplace_back(name, by_name.at(name));
  const auto weights = add(intake, cuts_signature(plan));

  keep_slices(tensors, plan, weights, intake.buffers);
  keep_shards(tensors, plan, weights);

  set_number_formats(tensors, plan);
  for (const at::Tensor& table : tensors.sparse_tables) {
    if (Weight* weight = store_.find(table)) weight->mark_as_sparse_table();
  }
  if (settings_.amp_level != AmpLevel::O2 && !store_.may_split() && !job_.state.device.is_cpu())
    tensors.after_move();

  if (!model.rewrites) model.rewrites = std::make_shared<Rewrites>(rewrites_);
  model.buffer_stages = plan.buffer_stages;
  model.held = hold(values_of(tensors.parameters), model.serial);
  model.tensors = tensors;
}

// Weights that are cut, quantised or sharded are made whole one at a time, so the model need not
// fit a rank.
void Models::keep_slices(const ModelTensors& tensors, const ModelPlan& plan, const Added& weights,
                         const NamedTensors& buffers) {
  const bool is_model_parallel = job_.groups.model->size() > 1;
  std::set<size_t> left_to_sharding;
  for (const PlannedUnit& unit : plan.units)
    left_to_sharding.insert(unit.weights.begin(), unit.weights.end());
  std::vector<at::Tensor> whole;
  for (size_t index = 0; index < weights.size(); ++index) {
    const Layout& layout = plan.layouts[index].second;
    Weight& weight = *weights[index];
    const auto quantized = plan.quantized.find(identity(weight.tensor()));
    if (layout.is_model_parallel() || quantized != plan.quantized.end()) {
      if (!weight.is_quantized()) synchronize({weight.tensor()}, {}, nullptr);
      if (!weight.is_quantized() && quantized != plan.quantized.end())
        WeightStore::quantize(weight, settings_.quantize_frozen, quantized->second);
      if (layout.is_model_parallel()) store_.keep_slice(weight, layout);
    } else if (is_model_parallel || !left_to_sharding.contains(index)) {
      whole.push_back(weight.tensor());
    }
  }
  synchronize(whole, buffers, &tensors);
  if (is_model_parallel || !plan.quantized.empty()) return_free_memory();
  const auto group = plan.has_cuts() ? make_tensor_group(job_, plan.sequence_dim) : nullptr;
  if (group && tensors.module != nullptr) {
    for (auto* place : find_layer_groups(*tensors.module)) *place = group;
  }
  for (const GraphPlan& exported : plan.graphs) exported.apply(group);
  share_generators(job_);
}

void Models::keep_shards(const ModelTensors& tensors, const ModelPlan& plan, const Added& weights) {
  if (store_.sharding() == nullptr) return;
  std::string signature = "prepare(model)";
  std::vector<Sharding::UnitPlan> units;
  for (const PlannedUnit& unit : plan.units) {
    units.push_back({.members = {}, .enclosing = unit.enclosing});
    for (const size_t index : unit.weights) {
      const std::string& name = weights[index]->name();
      units.back().members.emplace_back(weights[index].get(), plan.low_precision.contains(name));
      signature += fmt::format(", {} in unit {}", name, units.size() - 1);
    }
  }
  job_.groups.gradient->require_same(signature, "Build the same model on all ranks.");
  if (!units.empty()) store_.keep_shards(units, tensors);
}

Models::Added Models::add(const Intake& intake, std::string_view plan_signature) {
  const c10::Device device = job_.state.device;
  std::string signature(intake.call);
  for (const auto& [name, tensor] : intake.weights) {
    signature += checked_signature(intake.call, device, name, tensor, /*is_weight=*/true);
    if (Weight* known = store_.find(tensor);
        known != nullptr && BucketSlot::of(*known).view().defined()) {
      fail(
          "prepare(model) cannot shard or split a model that has been trained through its "
          "optimizer alone. Prepare the model before the first backward().");
    }
  }
  if (settings_.broadcast_buffers || job_.groups.model->size() > 1) {
    for (const auto& [name, tensor] : intake.buffers)
      signature += checked_signature(intake.call, device, name, tensor, /*is_weight=*/false);
  }
  job_.world->require_same(signature.append(plan_signature), "Build the same model on all ranks.");

  if (intake.arrival == Arrival::AfterForward) {
    if (const auto unequal = find_unequal(*job_.world, values_of(intake.weights));
        !unequal.empty()) {
      fail(
          "{} was added after prepare() and has been used with different values on different "
          "ranks. Call prepare() again after the change, which gives all ranks rank 0's values.",
          intake.weights[unequal.front()].first);
    }
  }
  ++calls_;
  Added weights;
  weights.reserve(intake.weights.size());
  for (const auto& [name, tensor] : intake.weights)
    weights.push_back(store_.add({.name = name, .call = calls_, .model = intake.model}, tensor));
  return weights;
}

void Models::synchronize(std::vector<at::Tensor> weights, const NamedTensors& buffers,
                         const ModelTensors* model) const {
  DeviceMove to_device(job_.state.device, model);
  for (const at::Tensor& weight : weights) to_device(weight);
  for (const auto& [name, buffer] : buffers) to_device(buffer);
  copy_any_layout_from_rank(*job_.world, 0, std::move(weights));
  copy_any_layout_from_rank(settings_.broadcast_buffers ? *job_.world : *job_.groups.model, 0,
                            values_of(buffers));
}

HeldWeights Models::hold(std::span<const at::Tensor> tensors, int64_t before) const {
  HeldWeights held;
  std::set<int64_t> owners;
  for (const at::Tensor& tensor : tensors) {
    Weight* weight = store_.find(tensor);
    if (weight != nullptr)
      owners.insert(held.weights.emplace_back(weight->shared_from_this())->origin().model);
  }
  for (auto& model : all()) {
    if (model->serial < before && owners.contains(model->serial))
      held.models.push_back(std::move(model));
  }
  return held;
}

HeldWeights Models::add_optimizer(std::span<const at::Tensor> tensors, Arrival arrival) {
  NamedTensors loose;
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (store_.find(tensors[index]) == nullptr)
      loose.emplace_back(fmt::format("the optimizer's tensor #{}", index), tensors[index]);
  }
  loose = new_among(std::move(loose), {});
  const auto added = add({.call = "prepare(optimizer)", .weights = loose, .arrival = arrival});
  synchronize(values_of(loose), {}, nullptr);
  return hold(tensors);
}

void Models::follow_changes(Arrival arrival) {
  for (const auto& model : all()) {
    if (auto tensors = model->tensors.rescan()) extend(*model, std::move(*tensors), arrival);
  }
}

void Models::extend(ManagedModel& model, ModelTensors tensors, Arrival arrival) {
  NamedTensors weights = new_among(tensors.parameters, model.tensors.parameters);
  NamedTensors buffers = new_among(tensors.buffers(), model.tensors.buffers());
  const bool is_split = model.is_split;
  if (is_split && !weights.empty()) {
    fail(
        "the weight {} was added to a model after prepare() had divided it by tp_size or pp_size. "
        "Change the model before prepare().",
        weights.front().first);
  }
  Added added;
  if (!is_split && (!weights.empty() || !buffers.empty())) {
    if (arrival == Arrival::BeforeForward) {
      set_dtypes(tensors);
      const auto is_gained = [&](const at::Tensor& tensor) { return is_new(tensor); };
      return apply(model, tensors, planner_.plan(tensors, is_gained, {}), std::move(buffers));
    }
    std::erase_if(weights, [&](const auto& entry) { return store_.find(entry.second) != nullptr; });
    added = add({.call = "the use of a changed model",
                 .weights = weights,
                 .model = model.serial,
                 .arrival = arrival});
    synchronize(values_of(weights), {}, nullptr);
  }
  model.held = hold(values_of(tensors.parameters), model.serial);
  model.tensors = std::move(tensors);
}

std::vector<at::Tensor> Models::averaged_buffers(bool are_strided) const {
  std::vector<at::Tensor> buffers;
  if (!settings_.broadcast_buffers || job_.groups.statistics->size() == 1) return buffers;
  std::unordered_set<void*> listed;
  for (const auto& model : all()) {
    for (const auto& [name, buffer] : model->tensors.buffers()) {
      if ((buffer.layout() == at::kStrided) == are_strided &&
          listed.insert(identity(buffer)).second)
        buffers.push_back(buffer);
    }
  }
  return buffers;
}

void Models::average_buffers(BufferSources sources) const {
  Communicator& ranks = *job_.groups.statistics;
  detail::average_buffers(ranks, averaged_buffers(/*are_strided=*/true), sources);
  sources.have_same_fingerprint = false;
  average_sparse_buffers(ranks, averaged_buffers(/*are_strided=*/false), sources);
}

void Models::spread_buffers() const {
  if (job_.groups.pipeline->size() == 1) return;
  std::map<int, std::vector<at::Tensor>> by_stage;
  for (const auto& model : all()) {
    for (const auto& [name, buffer] : model->tensors.buffers()) {
      const auto stage = model->buffer_stages.find(name);
      if (stage != model->buffer_stages.end()) by_stage[stage->second].push_back(buffer);
    }
  }
  for (const auto& [stage, buffers] : by_stage)
    copy_any_layout_from_rank(*job_.groups.pipeline, stage, buffers);
}

}  // namespace accel::detail
