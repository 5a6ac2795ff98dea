#include "parallel/model_parallel.hpp"

#include <ATen/Functions.h>
#include <fmt/ranges.h>

#include <numeric>
#include <set>

#include "base/machine.hpp"
#include "base/report.hpp"
#include "comm/operations.hpp"
#include "parallel/data/sparse_buffers.hpp"
#include "parallel/data/sparse_gradients.hpp"
#include "torch_internals/generators.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"
#include "weights/device_move.hpp"
#include "weights/sharding/sharded_weight.hpp"

namespace accel::detail {
namespace {

// By the identity of each parameter and buffer.
std::unordered_map<void*, std::set<int>> find_holders(const std::vector<PipelineStage>& stages,
                                                      int ranks) {
  std::unordered_map<void*, std::set<int>> holders;
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    for (const auto& layer : stages[stage]) {
      for (const auto& list : {layer.ptr()->parameters(), layer.ptr()->buffers()}) {
        for (const at::Tensor& tensor : list) holders[identity(tensor)].insert(stage % ranks);
      }
    }
  }
  return holders;
}

std::vector<int64_t> strides_for(const at::Tensor& weight, const Cut* cut) {
  if (cut != nullptr && cut->dim == 1) return {1, weight.size(0)};
  if (cut == nullptr && is_dense(weight)) return weight.strides().vec();
  return at::IntArrayRef(c10::contiguous_strides(weight.sizes())).vec();
}

// Dropout outside the divided layers must draw the same mask on all of them.
void share_generators(Communicator& ranks, c10::Device device) {
  for (const c10::Device own : {c10::Device(at::kCPU), device}) {
    const GeneratorState generator(default_generator(own));
    ranks.broadcast(generator.state(), 0);
    generator.restore();
  }
}

void average_gradients(Communicator& ranks, std::string_view what,
                       const std::vector<Parameter*>& parameters) {
  std::vector<at::Tensor> gradients;
  std::vector<Parameter*> sparse;
  std::string sparse_shapes;
  int64_t elements = 0;
  for (Parameter* parameter : parameters) {
    if (parameter->has_sparse_gradient()) {
      sparse_shapes += ", and a sparse " + describe(sparse.emplace_back(parameter)->weight);
    } else if (parameter->weight.grad().defined()) {
      elements += gradients.emplace_back(parameter->weight.grad()).numel();
    }
  }
  ranks.require_same(fmt::format("backward(), with {} gradients of {} and {} elements{}",
                                 gradients.size(), what, elements, sparse_shapes),
                     "Ranks that divide a model must train the same weights.");
  average_in_place(ranks, gradients);
  for (Parameter* parameter : sparse) {
    parameter->sparse_mean = average_sparse(ranks, parameter->weight.grad());
    parameter->weight.mutable_grad() = parameter->sparse_mean;
  }
}

// In the order in which a sum of two takes the later kind.
enum class GradientKind : std::uint8_t { None, Sparse, Dense };

GradientKind kind_of_gradient(const Parameter* parameter) {
  if (parameter->sharded && parameter->weight.grad().defined()) return GradientKind::Dense;
  const at::Tensor& gradient = parameter->original.grad();
  if (!gradient.defined()) return GradientKind::None;
  return gradient.is_sparse() ? GradientKind::Sparse : GradientKind::Dense;
}

}  // namespace

ModelParallel::ModelParallel(const Job& job, const Settings& settings)
    : job_(job),
      settings_(settings.model_parallel),
      shares_buffers_(settings.broadcast_buffers),
      all_stages_(settings_.pipeline_size) {
  std::iota(all_stages_.begin(), all_stages_.end(), 0);  // NOLINT(*-use-ranges): C++23.
  if (all_stages_.size() > 1) ties_[all_stages_] = job.pipeline_ranks;
}

std::shared_ptr<Division> ModelParallel::divide(const ModelTensors& model) {
  const Mesh& mesh = job_.state.mesh;
  auto division = std::make_shared<Division>();
  const TensorPlan plan =
      settings_.tensor_size > 1 ? plan_tensor_cuts(model.module, settings_) : TensorPlan();
  if (settings_.pipeline_size > 1) division->stages = cut_into_stages(model.module, settings_);
  auto holders = find_holders(division->stages, mesh.size(Axis::Pipeline));
  const auto aliased = find_aliased(model);

  std::string signature = "prepare(model)";
  NamedTensors weights;
  for (const auto& [name, weight] : model.parameters) {
    if (division->placements.contains(identity(weight))) continue;
    if (placement_of(weight) || aliased.contains(identity(weight))) {
      fail(
          "{} shares memory with another tensor or belongs to another prepared model, so it cannot "
          "be divided. To tie two weights, register one tensor under both names.",
          name);
    }
    const auto found = plan.cuts.find(identity(weight));
    const Cut* cut = found != plan.cuts.end() ? &found->second : nullptr;
    const auto& own = holders[identity(weight)];
    const auto placement = std::make_shared<Placement>(
        Placement{.sizes = weight.sizes().vec(),
                  .strides = strides_for(weight, cut),
                  .dtype = weight.scalar_type(),
                  .cut_dim = cut != nullptr ? std::optional(cut->dim) : std::nullopt,
                  .parts = cut != nullptr ? cut->parts : std::vector<int64_t>(),
                  .holders = own.empty() ? all_stages_ : std::vector(own.begin(), own.end()),
                  .tensor_size = mesh.size(Axis::Tensor),
                  .tensor_rank = mesh.coordinate(Axis::Tensor),
                  .pipeline_rank = mesh.coordinate(Axis::Pipeline)});
    signature += fmt::format(", {} {} in parts {} on {}", name, describe(weight), placement->parts,
                             placement->holders);
    division->placements[identity(weight)] = placement;
    weights.emplace_back(name, weight);
  }
  std::vector<at::Tensor> buffers;
  for (const auto& [name, buffer] : model.buffers()) {
    signature += fmt::format(", {} {}", name, describe(buffer));
    if (buffer.layout() != at::kStrided) signature += c10::str(" ", buffer.layout());
    const auto& own = holders[identity(buffers.emplace_back(buffer))];
    division->buffers[own.empty() ? 0 : *own.begin()].push_back(buffer);
  }
  job_.world->require_same(signature, "Build the same model on all ranks.");

  adopt(buffers, shares_buffers_ ? *job_.world : ranks());
  for (const auto& [name, weight] : weights)
    place(name, weight, *division->placements.at(identity(weight)));
  return_free_memory();
  const auto group =
      std::make_shared<TensorGroup>(TensorGroup{.ranks = job_.tensor_ranks,
                                                .rank = mesh.coordinate(Axis::Tensor),
                                                .size = mesh.size(Axis::Tensor),
                                                .sequence_dim = plan.sequence_dim});
  for (auto* place : plan.groups) *place = group;
  if (group->size > 1) share_generators(*job_.tensor_ranks, job_.state.device);
  std::erase_if(divisions_, [](const auto& known) { return known.expired(); });
  divisions_.push_back(division);
  return division;
}

void ModelParallel::adopt(const std::vector<at::Tensor>& tensors, Communicator& among) const {
  DeviceMove to_device(job_.state.device);
  for (const at::Tensor& tensor : tensors) to_device(tensor);
  copy_any_layout_from_rank(among, 0, tensors);
}

void ModelParallel::place(const std::string& name, const at::Tensor& weight,
                          const Placement& placement) {
  adopt({weight}, *job_.world);
  const auto& holders = placement.holders;
  if (holders.size() > 1 && !ties_.contains(holders)) {
    auto ranks = job_.pipeline_ranks->split(placement.is_here() ? 1 : 0);
    ties_[holders] = placement.is_here() ? std::move(ranks) : nullptr;
  }
  if (placement.is_here() && !placement.cut_dim && is_dense(weight)) return;
  weight.mutable_grad().reset();
  if (placement.is_here()) return replace_data(weight, placement.slice_of(weight));
  const auto absent = std::make_shared<StorageGuard>(
      fmt::format("the weight {} is on another stage of the pipeline. Run the model with "
                  "pipeline_step(), and read its weights with get_state_dict().",
                  name));
  replace_data(weight, absent->make_tensor(placement.sizes, placement.strides, weight.options()));
}

std::shared_ptr<const Placement> ModelParallel::placement_of(const at::Tensor& weight) const {
  for (const auto& known : divisions_) {
    const auto division = known.lock();
    if (!division) continue;
    const auto found = division->placements.find(identity(weight));
    if (found != division->placements.end()) return found->second;
  }
  return nullptr;
}

bool ModelParallel::counts(const at::Tensor& weight) const {
  const auto placement = placement_of(weight);
  return placement ? placement->is_first_copy() : ranks().rank() == 0;
}

std::vector<int> ModelParallel::holders_of(const at::Tensor& weight) const {
  const auto placement = placement_of(weight);
  return placement ? placement->holders : all_stages_;
}

int64_t ModelParallel::ties_of(const at::Tensor& weight) const {
  return std::ssize(holders_of(weight));
}

std::vector<Parameter*> ModelParallel::tied_on(const std::vector<int>& holders,
                                               std::vector<Parameter*> parameters) const {
  std::erase_if(parameters, [&](const Parameter* parameter) {
    return holders_of(parameter->original) != holders;
  });
  std::ranges::stable_sort(parameters, {}, &Parameter::name);
  return parameters;
}

void ModelParallel::fill_tied_gradients(const std::vector<Parameter*>& parameters) {
  for (const auto& [holders, ranks] : ties_) {
    const auto tied = ranks ? tied_on(holders, parameters) : std::vector<Parameter*>();
    if (tied.empty()) continue;
    std::vector<GradientKind> kinds(tied.size());
    std::ranges::transform(tied, kinds.begin(), kind_of_gradient);
    ranks->require_same(fmt::format("backward(), with {} weights tied across stages", tied.size()));
    ranks->all_reduce(at::from_blob(kinds.data(), {std::ssize(kinds)}, at::kByte), ReduceOp::Max);
    for (size_t index = 0; index < tied.size(); ++index) {
      if (kinds[index] == kind_of_gradient(tied[index])) continue;
      const at::Tensor& original = tied[index]->original;
      if (kinds[index] == GradientKind::Sparse) {
        original.mutable_grad() = sparse_zeros_like(original);
      } else {
        const auto options = original.options().dtype(tied[index]->gradient_dtype());
        const auto dense = at::empty_strided(original.sizes(), original.strides(), options).zero_();
        if (original.grad().defined()) dense.add_(original.grad().detach());
        original.mutable_grad() = dense;
      }
      tied[index]->touched = true;
    }
  }
}

void ModelParallel::average_copies(const std::vector<Parameter*>& parameters) {
  if (settings_.tensor_size > 1) {
    auto whole = parameters;
    std::erase_if(whole, [&](const Parameter* parameter) {
      const auto placement = placement_of(parameter->original);
      return placement && placement->cut_dim;
    });
    average_gradients(*job_.tensor_ranks, "undivided weights", whole);
  }
  for (const auto& [holders, ranks] : ties_) {
    const auto tied = ranks ? tied_on(holders, parameters) : std::vector<Parameter*>();
    if (!tied.empty()) average_gradients(*ranks, "tied weights", tied);
  }
}

void ModelParallel::spread_buffers() const {
  for (const auto& known : divisions_) {
    const auto division = known.lock();
    if (!division) continue;
    for (const auto& [holder, buffers] : division->buffers)
      copy_any_layout_from_rank(pipeline_ranks(), holder, buffers);
  }
}

}  // namespace accel::detail
