#include "checkpoint/frozen_weights.hpp"

#include <ATen/Functions.h>

#include "base/text.hpp"
#include "tuning/adapter.hpp"

namespace accel::detail {
namespace {

// Collective. In float32, since some settings widen frozen 16-bit weights.
int64_t checksum_of_whole(const WeightStore& store, const StateTensor& weight) {
  at::Tensor values = store.gather(weight.layout, weight.local()).cpu();
  if (values.is_floating_point() && values.element_size() < 4) values = values.to(at::kFloat);
  values = values.contiguous();
  return checksum({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
}

}  // namespace

std::vector<FrozenChecksums> choose_left_out(const TrainingState& state,
                                             std::optional<bool> option) {
  const WeightStore& store = state.parallel->weights;
  Communicator& ranks = *state.job->world;
  std::vector<FrozenChecksums> chosen;
  for (const ModelTensors& model : state.models) {
    FrozenChecksums& checksums = chosen.emplace_back();
    if (option.value_or(find_lora_layers(model).empty())) continue;
    auto tensors = state_tensors(model, &store);
    std::erase_if(tensors, [](const StateTensor& one) { return one.is_buffer; });
    const at::Tensor is_needed = at::empty({std::ssize(tensors)}, at::kLong);
    for (int64_t index = 0; index < std::ssize(tensors); ++index) {
      const at::Tensor& tensor = tensors[index].tensor;
      is_needed[index] = tensor.requires_grad() || store.find(tensor)->is_trained();
    }
    ranks.require_same(
        fmt::format("save_state(), with {} weights that may be frozen", tensors.size()));
    ranks.all_reduce(is_needed, ReduceOp::Max);
    for (int64_t index = 0; index < std::ssize(tensors); ++index) {
      if (is_needed[index].item<int64_t>() == 0)
        checksums[tensors[index].names[0]] = checksum_of_whole(store, tensors[index]);
    }
  }
  return chosen;
}

std::vector<StateTensor> without(std::vector<StateTensor> tensors,
                                 const FrozenChecksums& left_out) {
  std::erase_if(tensors, [&](const StateTensor& one) { return left_out.contains(one.names[0]); });
  return tensors;
}

void require_same_base(const ModelTensors& model, const WeightStore& store,
                       const FrozenChecksums& left_out, const Path& checkpoint) {
  FrozenChecksums unmatched = left_out;
  const auto tensors = state_tensors(model, &store);
  for (const StateTensor& weight : tensors) {
    const auto saved = left_out.find(weight.names[0]);
    if (saved != left_out.end() && saved->second == checksum_of_whole(store, weight))
      unmatched.erase(saved->first);
  }
  if (store.job().world->all_reduce_number(unmatched.empty() ? 0 : 1, ReduceOp::Max) > 0) {
    fail(
        "{} leaves out the model's frozen weights, and was trained on other ones: {} differs. Load "
        "the same base model first, under the same quantize_frozen.",
        shown(checkpoint),
        unmatched.empty() ? "another rank's" : printable(unmatched.begin()->first));
  }
  for (const StateTensor& weight : without(tensors, left_out)) {
    if (!weight.is_buffer) store.find(weight.tensor)->mark_as_trained();
  }
}

}  // namespace accel::detail
