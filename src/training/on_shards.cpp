#include "training/on_shards.hpp"

#include <c10/util/Type.h>

#include <unordered_map>

#include "base/report.hpp"
#include "optim/optimizer_state.hpp"
#include "torch_internals/archives.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using torch::optim::Optimizer;

// An entry among the state that keeps torch::save from writing one rank's part as if it were all.
struct PartialState final : torch::optim::OptimizerCloneableParamState<PartialState> {
  using OptimizerParamState::serialize;
  void serialize(torch::serialize::OutputArchive& /*archive*/) const override {
    fail(
        "this optimizer's state is sharded, so torch::save() would write only one rank's part. Use "
        "save_state().");
  }

  static void* key() {
    static char unique = 0;
    return &unique;
  }
};

bool holds_tensor_of(const c10::IValue& value, at::IntArrayRef sizes) {
  const auto holds = [&](const c10::IValue& item) { return holds_tensor_of(item, sizes); };
  if (value.isTensor()) return value.toTensor().defined() && value.toTensor().sizes() == sizes;
  if (value.isList()) return std::ranges::any_of(value.toListRef(), holds);
  if (!value.isGenericDict()) return false;
  const auto dict = value.toGenericDict();
  // NOLINTNEXTLINE(*-use-ranges): its iterators do not meet the concepts.
  return std::any_of(dict.begin(), dict.end(),
                     [&](const auto& entry) { return holds(entry.value()); });
}

// State may date from before prepare(), or have been loaded. Adagrad's is made in its constructor.
void fit_state(Optimizer& optimizer, const Weight& weight, const at::Tensor& local) {
  const Layout& layout = weight.layout();
  if (!layout.is_here()) optimizer.state().erase(identity(weight.tensor()));
  const auto state = optimizer.state().find(identity(weight.tensor()));
  if (state == optimizer.state().end()) return;
  for (at::Tensor* tensor : tensors_in(*state->second)) {
    if (layout.cut && tensor->sizes() == layout.sizes) *tensor = layout.slice_of(*tensor);
    if (tensor->sizes() != local.sizes()) *tensor = layout.shard_of(*tensor).clone();
    *tensor = tensor->to(local.device(), local.scalar_type());
  }
}

void move_state(Optimizer& optimizer, const at::Tensor& from, const at::Tensor& to) {
  const auto found = optimizer.state().find(identity(from));
  if (found == optimizer.state().end()) return;
  auto state = std::move(found->second);
  optimizer.state().erase(found);
  optimizer.state()[identity(to)] = std::move(state);
}

}  // namespace

bool can_step_on_shards(Optimizer& optimizer, const WeightStore& store) {
  if (!is_element_wise(optimizer)) return false;
  const auto& state = optimizer.state();
  const auto is_opaque = [](const auto& entry) { return fields_of(*entry.second).tensors.empty(); };
  if (make_state(optimizer) || state.count(PartialState::key()) > 0) return true;
  const bool shards = store.sharding() != nullptr;
  if (shards && hides_members(optimizer) == true) return false;
  if (!state.empty() && std::ranges::none_of(state, is_opaque)) return true;

  // Only what the optimizer saves shows its own kind of state. No slice has the whole shape of the
  // largest weight that is cut, so a tensor of that shape is full-size.
  std::optional<Layout> largest;
  const auto size_of = [](const Layout& layout) {
    return std::pair(layout.cut.has_value(), c10::multiply_integers(layout.sizes));
  };
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& tensor : group.params()) {
      Layout layout = store.layout_of(tensor);
      if (!largest || size_of(layout) > size_of(*largest)) largest = std::move(layout);
    }
  }
  if (!largest || largest->sizes.empty()) return true;
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  const auto saved = archive_as_dict(archive);
  if (saved.empty()) return !shards || (state.empty() && hides_members(optimizer) == false);
  return !holds_tensor_of(saved, largest->sizes);
}

void move_state_to_weights(Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& weight : group.params()) {
      const auto state = optimizer.state().find(identity(weight));
      if (state == optimizer.state().end()) continue;
      for (at::Tensor* tensor : tensors_in(*state->second)) {
        const bool is_narrow = tensor->is_floating_point() && tensor->element_size() == 2;
        *tensor = tensor->to(weight.device(), (is_narrow ? weight : *tensor).scalar_type());
      }
    }
  }
}

OnShards::OnShards(Optimizer& optimizer, const WeightStore& store, bool applies)
    : optimizer_(optimizer), is_model_parallel_(applies && store.job().groups.model->size() > 1) {
  if (!applies || !store.may_split()) return;
  // All that can throw comes before the first swap.
  for (auto& group : optimizer.param_groups()) {
    for (at::Tensor& tensor : group.params()) {
      const Weight* weight = store.find(tensor);
      if (weight == nullptr || !weight->layout().is_partial()) continue;
      if (weight->sharded() != nullptr)
        swaps_.push_back({&tensor, tensor, weight->sharded()->current()});
      fit_state(optimizer, *weight, weight->local());
    }
  }
  optimizer.state().erase(PartialState::key());
  for (const auto& [place, usual, shard] : swaps_) {
    *place = shard;
    move_state(optimizer, usual, shard);
  }
}

OnShards::~OnShards() {
  for (const auto& [place, usual, shard] : swaps_) {
    move_state(optimizer_, shard, usual);
    *place = usual;
  }
  if (is_partial() && !optimizer_.state().empty()) {
    optimizer_.state()[PartialState::key()] = std::make_unique<PartialState>();
  }
}

PartsOfWeights::PartsOfWeights(WeightStore& store) : job_(store.job()) {
  for (const Weight* weight : store.all()) {
    const Layout& layout = weight->layout();
    if (layout.cut || layout.is_sharded) layouts_[identity(weight->local())] = &layout;
  }
}

at::Tensor PartsOfWeights::gather(const at::Tensor& weight, const at::Tensor& own) const {
  const auto found = layouts_.find(identity(weight));
  if (found == layouts_.end()) return own;
  Layout layout = *found->second;
  layout.stages.clear();
  Groups groups = job_.groups;
  groups.model = groups.tensor;
  const c10::Device device = job_.state.device;
  const at::Tensor whole =
      at::empty_strided(layout.sizes, layout.strides, own.options().device(device));
  gather_whole(groups, layout, layout.is_sharded ? untracked(own) : layout.flatten(own),
               flat_memory(whole, {.end = whole.numel()}), device);
  return whole;
}

at::Tensor PartsOfWeights::take(const at::Tensor& weight, const at::Tensor& whole) const {
  const auto found = layouts_.find(identity(weight));
  if (found == layouts_.end()) return whole;
  const Layout& layout = *found->second;
  const at::Tensor slice = layout.cut ? layout.slice_of(whole) : whole;
  return (layout.is_sharded ? layout.shard_of(slice) : slice).to(weight.device());
}

}  // namespace accel::detail
