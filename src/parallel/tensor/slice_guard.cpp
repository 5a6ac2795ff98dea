#include "parallel/tensor/slice_guard.hpp"

#include "base/report.hpp"
#include "torch_internals/autograd.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

thread_local bool uses_slices = false;

struct GuardedSlice final : Weight::Attachment {
  explicit GuardedSlice(Weight& /*weight*/) {}
  bool is_guarded = false;
};

class SliceCheck final : public Rewrite {
 public:
  explicit SliceCheck(const WeightStore& store) : store_(store) {}

  [[nodiscard]] Phase phase() const override { return Phase::Check; }
  [[nodiscard]] std::vector<std::string> operators() const override {
    return {"linear",
            "addmm",
            "mm",
            "matmul",
            "embedding",
            "norm.Scalar",
            "linalg_vector_norm",
            "pow.Tensor_Scalar",
            "square",
            "abs",
            "mul.Tensor"};
  }

  void apply(const HookedCall& call, c10::function_ref<void()> next) const override {
    if (uses_slices || is_in_backward()) return next();
    const bool is_layer = !call.handle().hasTag(at::Tag::pointwise) &&
                          !call.handle().schema().name().ends_with("norm");
    for (const c10::IValue& argument : call.arguments()) {
      if (!argument.isTensor() || !argument.toTensor().defined()) continue;
      const at::Tensor& tensor = argument.toTensor();
      if (is_layer || (at::GradMode::is_enabled() && tensor.requires_grad()))
        require_unguarded(tensor.is_view() ? at::Tensor(tensor._base()) : tensor);
    }
    next();
  }

 private:
  void require_unguarded(const at::Tensor& tensor) const {
    Weight* weight = store_.find(tensor);
    if (weight == nullptr || weight->is_summoned() ||
        !weight->attachment<GuardedSlice>().is_guarded)
      return;
    fail(
        "tp_size has left this rank a slice of {}, which is used outside a call of the prepared "
        "model. Call the model as model(x), and compute a penalty on weights inside its forward(). "
        "Other methods work inside summon_full_params().",
        weight->name());
  }

  const WeightStore& store_;
};

}  // namespace

void guard_slice(Weight& weight) { weight.attachment<GuardedSlice>().is_guarded = true; }

std::shared_ptr<const Rewrite> make_slice_check(const WeightStore& store) {
  return std::make_shared<SliceCheck>(store);
}

void withdraw_guarded_slices(WeightStore& store) {
  for (Weight* weight : store.all()) {
    if (!weight->attachment<GuardedSlice>().is_guarded) continue;
    const auto gone = std::make_shared<StorageGuard>(fmt::format(
        "the weight {} was divided among ranks, and the Accelerator that connected them is gone. "
        "Call get_state_dict() before that is destroyed.",
        weight->name()));
    const Layout& layout = weight->layout();
    replace_data(weight->tensor(),
                 gone->make_tensor(layout.sizes, layout.strides, weight->tensor().options()));
  }
}

UsingSlices::UsingSlices() : before_(std::exchange(uses_slices, true)) {}

UsingSlices::~UsingSlices() { uses_slices = before_; }

}  // namespace accel::detail
