#include "weights/whole_weights.hpp"

#include <ATen/Functions.h>

#include <algorithm>
#include <deque>
#include <unordered_map>
#include <unordered_set>

#include "base/report.hpp"
#include "comm/operations.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

std::vector<Parameter*> parameters_of(DataParallel& engine, const ModelTensors& model) {
  std::vector<at::Tensor> weights;
  for (const auto& [name, weight] : model.parameters) weights.push_back(weight);
  auto parameters = engine.parameters_of(weights);
  std::erase_if(parameters, [](const Parameter* parameter) { return parameter->is_summoned; });
  return parameters;
}

// Whether the program's tensor is something other than all the exact values.
bool is_disguised(const Parameter& parameter) {
  return parameter.sharded && !parameter.sharded->stays_whole();
}

// Collective. A sharded weight in new memory.
at::Tensor exact_copy(DataParallel& engine, const Parameter& parameter) {
  return engine.sharding()->group().gather_whole(parameter.sharded->layout(),
                                                 parameter.sharded->current());
}

at::Tensor assemble_whole(Communicator& ranks, const Placement& placement,
                          const at::Tensor& slice) {
  auto whole = at::empty_strided(placement.sizes, placement.strides, placement.dtype);
  placement.assemble(ranks,
                     placement.is_here() ? flat_memory(slice, {.end = slice.numel()})
                                         : at::empty({0}, placement.dtype),
                     flat_memory(whole, {.end = whole.numel()}));
  return whole;
}

// One weight, and perhaps its gradient, for as long as the program sees them whole.
class Summoned {
 public:
  Summoned(DataParallel& engine, Parameter& parameter, bool with_gradient) : parameter_(parameter) {
    const at::Tensor& original = parameter.original;
    if (with_gradient && parameter.sharded && parameter.weight.grad().defined()) {
      gradient_ = engine.sharding()->group().gather_whole(parameter.sharded->layout(),
                                                          parameter.weight.grad());
    }
    if (is_disguised(parameter)) {
      whole_ = exact_copy(engine, parameter);
      usual_data_ = untracked(original);
      replace_data(original, whole_);
    }
    if (gradient_.defined()) usual_gradient_ = std::exchange(original.mutable_grad(), gradient_);
    parameter.is_summoned = true;
  }
  Summoned(const Summoned&) = delete;
  Summoned& operator=(const Summoned&) = delete;

  // NOLINTNEXTLINE(*-exception-escape): it only puts back tensors that were there before.
  ~Summoned() {
    const at::Tensor& original = parameter_.original;
    parameter_.is_summoned = false;
    if (gradient_.defined() && original.grad().defined()) original.mutable_grad() = usual_gradient_;
    if (!usual_data_.defined()) return;
    replace_data(original, usual_data_);
    revoke(whole_.storage().getWeakStorageImpl(),
           fmt::format("this view of {} was valid only inside summon_full_params(). "
                       "Clone it there.",
                       parameter_.name));
  }

  [[nodiscard]] Parameter& parameter() const { return parameter_; }
  [[nodiscard]] bool has_gradient() const { return gradient_.defined(); }

  void keep_weight() const {
    if (usual_data_.defined()) parameter_.sharded->overwrite(untracked(parameter_.original));
    bump_version(parameter_.original);
  }

  void keep_gradient() const {
    const at::Tensor& whole = parameter_.original.grad();
    if (whole.defined())
      parameter_.weight.grad().copy_(parameter_.sharded->layout().part_of(whole));
  }

 private:
  Parameter& parameter_;
  at::Tensor usual_data_;
  at::Tensor whole_;
  at::Tensor gradient_;
  at::Tensor usual_gradient_;
};

struct Editable {
  const Summoned* owner;
  bool is_gradient;
  int64_t digest_before = 0;

  [[nodiscard]] at::Tensor tensor() const {
    const at::Tensor& weight = owner->parameter().original;
    return is_gradient ? weight.grad() : weight;
  }
  // Shape and dtype count too, and 0 is kept for "unchanged".
  [[nodiscard]] int64_t present_digest() const {
    const auto values = tensor().defined() ? digest(tensor()) : 0;
    return static_cast<int64_t>((values ^ std::hash<std::string>()(describe(tensor()))) | 1U);
  }
};

// Gives all ranks what any has changed. Returns the name of a tensor that two changed differently.
std::optional<std::string> spread_edits(Communicator& ranks,
                                        const std::vector<Editable>& editables) {
  std::vector<int64_t> own;
  for (const Editable& editable : editables) {
    const int64_t now = editable.present_digest();
    own.push_back(now == editable.digest_before ? 0 : now);
  }
  const auto all = at::zeros({ranks.size(), std::ssize(own)}, at::kLong);
  ranks.require_same("the end of summon_full_params()");
  ranks.all_gather(all, at::from_blob(own.data(), {std::ssize(own)}, at::kLong));
  const auto digests = all.accessor<int64_t, 2>();

  std::optional<std::string> conflict;
  for (int64_t index = 0; index < std::ssize(editables); ++index) {
    const Editable& editable = editables[index];
    const std::string& name = editable.owner->parameter().name;
    std::optional<int> editor;
    for (int rank = 0; rank < ranks.size(); ++rank) {
      if (digests[rank][index] == 0) continue;
      if (!editor) editor = rank;
      if (digests[rank][index] != digests[*editor][index]) conflict = name;
    }
    if (!editor) continue;
    at::Tensor values = editable.tensor();
    broadcast(ranks, leaves_of(values), *editor);
    if (values.defined()) untracked(editable.tensor()).copy_(values);
    editable.is_gradient ? editable.owner->keep_gradient() : editable.owner->keep_weight();
  }
  return conflict;
}

}  // namespace

torch::OrderedDict<std::string, at::Tensor> copy_state(DataParallel& engine,
                                                       const ModelTensors& model) {
  auto parameters = parameters_of(engine, model);
  std::erase_if(parameters, [](const Parameter* parameter) { return !is_disguised(*parameter); });
  if (!parameters.empty()) {
    engine.ranks().require_same(fmt::format("get_state_dict(), {} weights", parameters.size()),
                                "Pass the same model on all ranks.");
  }
  std::unordered_map<void*, at::Tensor> copied;
  for (const Parameter* parameter : parameters) {
    copied[identity(parameter->original)] = exact_copy(engine, *parameter).cpu();
  }
  if (const ModelParallel* divided = engine.model_parallel()) {
    engine.world().require_same(
        fmt::format("get_state_dict(), {} weights", model.parameters.size()),
        "Pass the same model on all ranks.");
    divided->spread_buffers();
    std::unordered_set<void*> assembled;
    for (const auto& [name, weight] : model.parameters) {
      const auto placement = divided->placement_of(weight);
      if (!placement || !assembled.insert(identity(weight)).second) continue;
      at::Tensor& copy = copied[identity(weight)];
      copy = assemble_whole(divided->ranks(), *placement, copy.defined() ? copy : weight);
    }
  }
  torch::OrderedDict<std::string, at::Tensor> copies("Tensor");
  for (const auto& list : {model.parameters, model.buffers()}) {
    for (const auto& [name, tensor] : list) {
      at::Tensor& copy = copied[identity(tensor)];
      if (!copy.defined())
        copy = tensor.detach().to(at::kCPU, tensor.dtype(), false, /*copy=*/true);
      copies.insert(name, copy);
    }
  }
  return copies;
}

void with_whole_weights(DataParallel& engine, const ModelTensors& model,
                        const std::function<void()>& work, bool with_gradients) {
  engine.require_undivided("summon_full_params()");
  const auto parameters = parameters_of(engine, model);
  engine.ranks().require_same(fmt::format("summon_full_params(), {} weights{}", parameters.size(),
                                          with_gradients ? " with gradients" : ""),
                              "Pass the same model and options on all ranks.");
  static_cast<void>(engine.hide_placeholders());  // Applies what the program has cleared.
  std::deque<Summoned> summoned;
  std::vector<Editable> editables;
  for (Parameter* parameter : parameters) {
    const Summoned& entry = summoned.emplace_back(engine, *parameter, with_gradients);
    editables.push_back({.owner = &entry, .is_gradient = false});
    if (entry.has_gradient()) editables.push_back({.owner = &entry, .is_gradient = true});
  }
  for (Editable& editable : editables) editable.digest_before = editable.present_digest();
  work();
  const auto conflict = spread_edits(engine.ranks(), editables);
  if (engine.sharding() != nullptr)
    engine.sharding()->group().finish_writing("summon_full_params()'s edits");
  if (conflict) {
    fail(
        "ranks changed {} in different ways inside summon_full_params(), so only the lowest rank's "
        "change is kept. Edit on one rank, or alike on all.",
        *conflict);
  }
}

}  // namespace accel::detail
