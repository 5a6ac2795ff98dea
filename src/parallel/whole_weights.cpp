#include "parallel/whole_weights.hpp"

#include <ATen/Functions.h>

#include <algorithm>
#include <unordered_set>

#include "base/report.hpp"
#include "comm/operations.hpp"
#include "parallel/data/sparse_buffers.hpp"
#include "parallel/data/sparse_gradients.hpp"
#include "parallel/repeated_weights.hpp"
#include "parallel/tensor/exchanges.hpp"
#include "parallel/tensor/tensor_plan.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"
#include "weights/quantized.hpp"

namespace accel::detail {
namespace {

// Each once, with those on other pipeline stages, and without those that are summoned.
WeightList registered_among(const WeightStore& store, std::span<const at::Tensor> tensors) {
  WeightList weights;
  std::unordered_set<const Weight*> seen{nullptr};
  for (const at::Tensor& tensor : tensors) {
    auto* const weight = store.find(tensor);
    if (seen.insert(weight).second && !weight->is_summoned()) weights.push_back(weight);
  }
  return weights;
}

// Whether a weight stays whole can differ between pipeline stages, but not within one.
void agree_on_gathering(const Job& job, const WeightList& weights, std::string_view call) {
  constexpr std::string_view remedy = "Pass the same model and options on all ranks.";
  if (job.groups.model->size() > 1)
    job.world->require_same(fmt::format("{}, {} weights", call, weights.size()), remedy);
  job.groups.gradient->require_same(
      fmt::format("{}, {} weights of which {} are whole", call, weights.size(),
                  std::ranges::count_if(weights, &Weight::is_whole)),
      remedy);
}

at::Tensor gather_gradient(const WeightStore& store, const Weight& weight, GradientKind kind) {
  const Layout& layout = weight.layout();
  const at::Tensor& own = weight.local().grad();
  if (kind == GradientKind::Dense) {
    if (own.defined() || !layout.is_here()) return store.gather(layout, own);
    // This rank has none, or one that has not been reduce-scattered yet.
    const at::Tensor& unreduced = weight.tensor().grad();
    return store.gather(
        layout, unreduced.defined() ? layout.shard_of(unreduced) : at::zeros_like(weight.local()));
  }
  // Only a pipeline leaves a sparse table on some ranks.
  at::Tensor whole = own.defined() ? own.detach().clone() : sparse_zeros_like(weight.tensor());
  copy_any_layout_from_rank(*store.job().groups.pipeline, layout.stages.at(0), {whole});
  return whole;
}

}  // namespace

// One weight, and perhaps its gradient, for as long as the program sees them whole.
class WholeWeights::Summoned {
 public:
  // Either whole tensor is undefined if the weight's own will do.
  Summoned(Weight& weight, at::Tensor whole, at::Tensor whole_gradient)
      : weight_(weight.shared_from_this()),
        whole_(std::move(whole)),
        has_gradient_(whole_gradient.defined()) {
    const at::Tensor& tensor = weight.tensor();
    is_gathered_on_use_ = weight.sharded() != nullptr && !weight.sharded()->stays_whole();
    if (has_gradient_)
      usual_gradient_ = std::exchange(tensor.mutable_grad(), std::move(whole_gradient));
    if (whole_.defined()) {
      usual_data_ = untracked(tensor);
      replace_data(tensor, whole_);
    }
    WeightStore::set_summoned(weight, true);
  }
  Summoned(const Summoned&) = delete;
  Summoned& operator=(const Summoned&) = delete;

  // NOLINTNEXTLINE(*-exception-escape): it only puts back tensors that were there before.
  ~Summoned() {
    const at::Tensor& tensor = weight_->tensor();
    WeightStore::set_summoned(*weight_, false);
    if (has_gradient_ && tensor.grad().defined()) tensor.mutable_grad() = usual_gradient_;
    if (!whole_.defined()) return;
    replace_data(tensor, usual_data_);
    revoke(whole_.storage().getWeakStorageImpl(),
           fmt::format("this view of {} was valid only inside summon_full_params() or the "
                       "optimizer's step(). Clone it there.",
                       weight_->name()));
  }

  [[nodiscard]] const Weight& weight() const { return *weight_; }
  [[nodiscard]] bool has_gradient() const { return has_gradient_; }

  void keep_weight() const {
    bump_version(weight_->tensor());
    if (!whole_.defined() || !weight_->layout().is_here()) return;
    if (weight_->is_quantized()) return assign_quantized(usual_data_, weight_->tensor());
    const at::Tensor slice = own_slice(weight_->tensor());
    is_gathered_on_use_ ? weight_->sharded()->overwrite(slice)
                        : static_cast<void>(usual_data_.copy_(slice));
  }

  void keep_gradient() const {
    const at::Tensor& whole = weight_->tensor().grad();
    const Layout& layout = weight_->layout();
    const at::Tensor& own = layout.is_sharded ? weight_->local().grad() : usual_gradient_;
    if (!has_gradient_ || !whole.defined() || !own.defined()) return;
    if (own.is_sparse()) return assign_sparse(own, whole);
    own.detach().copy_(layout.is_sharded ? layout.shard_of(own_slice(whole)) : own_slice(whole));
  }

 private:
  [[nodiscard]] at::Tensor own_slice(const at::Tensor& whole) const {
    const Layout& layout = weight_->layout();
    if (whole.sizes() != layout.sizes) {
      fail("the weight {} has the shape {}, but it or its gradient was given {}", weight_->name(),
           c10::str(at::IntArrayRef(layout.sizes)), describe(whole));
    }
    return layout.cut ? layout.slice_of(whole) : untracked(whole);
  }

  std::shared_ptr<Weight> weight_;
  at::Tensor whole_;
  at::Tensor usual_data_;
  at::Tensor usual_gradient_;
  bool has_gradient_;
  bool is_gathered_on_use_ = false;
};

// A weight or gradient that the program may change.
struct WholeWeights::Edit {
  const Summoned* owner;
  bool is_gradient;
  int64_t digest_before = 0;

  [[nodiscard]] at::Tensor tensor() const {
    const at::Tensor& weight = owner->weight().tensor();
    return is_gradient ? weight.grad() : weight;
  }
  // Shape and dtype count too, and 0 is kept for "unchanged".
  [[nodiscard]] int64_t present_digest() const {
    const auto values = tensor().defined() ? digest_any_layout(tensor()) : 0;
    return static_cast<int64_t>((values ^ std::hash<std::string>()(describe(tensor()))) | 1U);
  }
  // Collective.
  void keep_from(Communicator& ranks, int editor) const {
    at::Tensor values = guard_of(tensor()) ? tensor().detach().clone() : tensor();
    broadcast(ranks, leaves_of(values), editor);
    if (values.defined()) untracked(tensor()).copy_(values);
    is_gradient ? owner->keep_gradient() : owner->keep_weight();
  }
};

WholeWeights::WholeWeights(WeightStore& store, std::span<const at::Tensor> tensors,
                           bool with_gradients, std::string_view call)
    : store_(store), call_(call) {
  const WeightList weights = registered_among(store, tensors);
  agree_on_gathering(store.job(), weights, with_gradients ? call_ + ", with gradients" : call_);
  static_cast<void>(store.hide_placeholders());  // Applies what the program has cleared.
  const auto kinds = with_gradients ? agree_on_gradient_kinds(*store.job().groups.model, weights)
                                    : std::vector(weights.size(), GradientKind::None);
  for (size_t index = 0; index < weights.size(); ++index) {
    Weight& weight = *weights[index];
    const Layout& layout = weight.layout();
    // A sharded weight's gradient is whole until it has been reduce-scattered.
    const bool has_parts =
        layout.is_model_parallel() || (layout.is_sharded && weight.local().grad().defined());
    at::Tensor gradient;
    if (has_parts && kinds[index] != GradientKind::None)
      gradient = gather_gradient(store, weight, kinds[index]);
    at::Tensor whole;
    if (!weight.is_whole()) whole = store.gather(layout, store.local_values(weight.tensor()));
    summoned_.push_back(std::make_unique<Summoned>(weight, std::move(whole), std::move(gradient)));
  }
}

WholeWeights::~WholeWeights() = default;

void WholeWeights::finish_writing() const {
  if (store_.sharding() != nullptr) store_.sharding()->group().finish_writing(call_);
}

void WholeWeights::keep_all() {
  for (const auto& summoned : summoned_) {
    summoned->keep_weight();
    summoned->keep_gradient();
  }
  finish_writing();
}

void WholeWeights::edit(const std::function<void()>& work) {
  std::vector<Edit> edits;
  for (const auto& summoned : summoned_) {
    edits.push_back({.owner = summoned.get(), .is_gradient = false});
    if (summoned->has_gradient()) edits.push_back({.owner = summoned.get(), .is_gradient = true});
  }
  for (Edit& edit : edits) edit.digest_before = edit.present_digest();
  work();

  std::vector<int64_t> own;
  for (const Edit& edit : edits) {
    const int64_t now = edit.present_digest();
    own.push_back(now == edit.digest_before ? 0 : now);
  }
  Communicator& ranks = *store_.job().world;
  ranks.require_same(fmt::format("the end of {}, {} tensors", call_, own.size()));
  const auto all = at::zeros({ranks.size(), std::ssize(own)}, at::kLong);
  ranks.all_gather(all, at::from_blob(own.data(), {std::ssize(own)}, at::kLong));
  const auto digests = all.accessor<int64_t, 2>();
  std::optional<std::string> conflict;
  for (int64_t index = 0; index < std::ssize(edits); ++index) {
    std::optional<int> editor;
    for (int rank = 0; rank < ranks.size(); ++rank) {
      if (digests[rank][index] == 0) continue;
      if (!editor) editor = rank;
      if (digests[rank][index] != digests[*editor][index])
        conflict = edits[index].owner->weight().name();
    }
    if (editor) edits[index].keep_from(ranks, *editor);
  }
  finish_writing();
  if (conflict) {
    fail(
        "ranks changed {} in different ways inside {}, so only the lowest rank's change is kept. "
        "Edit on one rank, or alike on all.",
        *conflict, call_);
  }
}

void summon_model(Parallelism& parallel, const ModelTensors& model,
                  const std::function<void()>& work, bool with_gradients) {
  const Job& job = parallel.weights.job();
  WholeWeights whole(parallel.weights, values_of(model.parameters), with_gradients,
                     "summon_full_params()");
  parallel.models.spread_buffers();

  // Without its group, a parallel layer runs as the plain LibTorch layer, on any rank alone.
  std::vector<std::pair<std::shared_ptr<const TensorGroup>*, std::shared_ptr<const TensorGroup>>>
      groups;
  if (model.module != nullptr) {
    for (auto* place : find_layer_groups(*model.module))
      groups.emplace_back(place, std::exchange(*place, {}));
  }
  const auto restore = c10::make_scope_exit([&] {
    for (const auto& [place, group] : groups) {
      if (group) *place = group;  // A layer that the model lists twice had it only once.
    }
  });
  whole.edit(work);
  share_generators(job);  // One rank alone may have drawn.
}

torch::OrderedDict<std::string, at::Tensor> copy_state(Parallelism& parallel,
                                                       const ModelTensors& model) {
  const WeightStore& store = parallel.weights;
  const WeightList weights = registered_among(store, values_of(model.parameters));
  const bool is_model_parallel = store.job().groups.model->size() > 1 && !weights.empty();
  if (is_model_parallel || !std::ranges::all_of(weights, &Weight::is_whole))
    agree_on_gathering(store.job(), weights, "get_state_dict()");
  if (is_model_parallel) parallel.models.spread_buffers();

  std::unordered_map<void*, at::Tensor> copied;
  for (const Weight* weight : weights) {
    if (weight->is_whole()) continue;
    copied[identity(weight->tensor())] =
        store.gather(weight->layout(), store.local_values(weight->tensor())).cpu();
  }
  torch::OrderedDict<std::string, at::Tensor> copies("Tensor");
  for (const auto& list : {model.parameters, model.saved_buffers()}) {
    for (const auto& [name, tensor] : list) {
      at::Tensor& copy = copied[identity(tensor)];
      if (!copy.defined())
        copy = tensor.detach().to(at::kCPU, tensor.dtype(), false, /*copy=*/true);
      copies.insert(name, copy);
    }
  }
  return copies;
}

}  // namespace accel::detail
