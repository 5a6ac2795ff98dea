#include "parallel/data/compression.hpp"

#include <ATen/Functions.h>

#include <algorithm>

#include "torch_internals/generators.hpp"

namespace accel::detail {
namespace {

CommHook narrow_to(at::ScalarType dtype) {
  return [dtype](const GradBucket& bucket) {
    const at::Tensor& buffer = bucket.buffer();
    if (buffer.element_size() == 2) return bucket.all_reduce(buffer, Reduction::Mean);
    const auto narrow = buffer.to(dtype);
    bucket.all_reduce(narrow, Reduction::Mean);
    buffer.copy_(narrow);
  };
}

// Averages the tensors in one message.
void average(const GradBucket& bucket, const std::vector<at::Tensor>& tensors) {
  if (tensors.empty()) return;
  const auto packed = at::flatten_dense_tensors(tensors);
  bucket.all_reduce(packed, Reduction::Mean);
  at::_foreach_copy_(tensors, at::unflatten_dense_tensors(packed, tensors));
}

// Vogels, Karimireddy and Jaggi, 2019. A gradient M is sent as P = MQ and then Q = M'P, which is
// one step of power iteration from the last Q. What PQ' misses of a rank's own M is added to its
// next gradient.
class PowerSgd {
 public:
  PowerSgd(int64_t rank, int64_t start, std::shared_ptr<PowerSgdStates> states)
      : rank_(rank), start_(start), states_(std::move(states)) {}

  void operator()(const GradBucket& bucket) {
    PowerSgdState& state = (*states_)[bucket.index()];
    if (state.reductions++ < start_) return bucket.all_reduce(bucket.buffer(), Reduction::Mean);
    std::vector<at::Tensor> compressed;
    std::vector<at::Tensor> first_message;
    for (const at::Tensor& gradient : bucket.gradients()) {
      if (is_worth_compressing(gradient)) {
        compressed.push_back(gradient);
      } else if (gradient.numel() > 0) {
        first_message.push_back(gradient.is_complex() ? at::view_as_real(gradient) : gradient);
      }
    }
    if (!fits(state, compressed)) begin(state, compressed, bucket.index());

    std::vector<at::Tensor> matrices;
    std::vector<at::Tensor> lefts;
    for (size_t index = 0; index < compressed.size(); ++index) {
      // A checkpoint loads them into host memory.
      for (auto* kept : {&state.errors, &state.rights})
        (*kept)[index] = (*kept)[index].to(compressed[index].device());
      compressed[index].add_(state.errors[index], bucket.loss_scale() / state.loss_scale);
      matrices.push_back(compressed[index].flatten(1));
      lefts.push_back(matrices[index].mm(state.rights[index]));
    }
    first_message.insert(first_message.end(), lefts.begin(), lefts.end());
    average(bucket, first_message);
    if (compressed.empty()) return;

    std::vector<at::Tensor> rights;
    for (size_t index = 0; index < compressed.size(); ++index) {
      lefts[index] = orthonormal(lefts[index]);
      rights.push_back(matrices[index].t().mm(lefts[index]));
    }
    average(bucket, rights);
    // An overflow reaches the scaler through the result, and must not stay in the state.
    const bool is_finite = at::flatten_dense_tensors(rights).isfinite().all().item<bool>();
    for (size_t index = 0; index < compressed.size(); ++index) {
      const auto estimate = lefts[index].mm(rights[index].t()).view_as(compressed[index]);
      if (is_finite) {
        at::sub_out(state.errors[index], compressed[index], estimate);
        state.rights[index] = orthonormal(rights[index]);
      }
      compressed[index].copy_(estimate);
    }
    if (is_finite) state.loss_scale = bucket.loss_scale();
  }

 private:
  // State from a checkpoint may be that of other buckets, or of another width.
  [[nodiscard]] bool fits(const PowerSgdState& state,
                          const std::vector<at::Tensor>& gradients) const {
    const auto is_error = [](const at::Tensor& error, const at::Tensor& gradient) {
      return error.sizes() == gradient.sizes() && error.dtype() == gradient.dtype();
    };
    const auto is_right = [&](const at::Tensor& right, const at::Tensor& /*gradient*/) {
      return right.size(-1) == rank_;
    };
    return std::ranges::equal(state.errors, gradients, is_error) &&
           std::ranges::equal(state.rights, gradients, is_right);
  }

  // The factors must at least halve the size.
  [[nodiscard]] bool is_worth_compressing(const at::Tensor& gradient) const {
    const auto dtype = gradient.scalar_type();
    if (gradient.dim() < 2 || gradient.numel() == 0) return false;
    const int64_t rows = gradient.size(0);
    return (dtype == at::kFloat || dtype == at::kDouble) &&
           2 * (rows + (gradient.numel() / rows)) * rank_ < gradient.numel();
  }

  void begin(PowerSgdState& state, const std::vector<at::Tensor>& gradients, int64_t seed) const {
    state = {.reductions = state.reductions};
    const auto generator = make_generator(seed);
    for (const at::Tensor& gradient : gradients) {
      state.errors.push_back(at::zeros_like(gradient));
      const auto right = at::randn({gradient.numel() / gradient.size(0), rank_}, generator);
      state.rights.push_back(orthonormal(right.to(gradient.options())));
    }
  }

  // Householder's method also copes with columns that are zero or depend on each other.
  static at::Tensor orthonormal(const at::Tensor& columns) {
    return std::get<0>(at::linalg_qr(columns));
  }

  int64_t rank_;
  int64_t start_;
  std::shared_ptr<PowerSgdStates> states_;
};

}  // namespace

CommHook make_comm_hook(const Settings& settings, std::shared_ptr<PowerSgdStates> states) {
  switch (settings.comm_hook) {
    case DDPCommunicationHookType::FP16:
      return narrow_to(at::kHalf);
    case DDPCommunicationHookType::BF16:
      return narrow_to(at::kBFloat16);
    case DDPCommunicationHookType::POWER_SGD:
      return PowerSgd(settings.power_sgd_rank, settings.power_sgd_start, std::move(states));
    default:
      return nullptr;
  }
}

}  // namespace accel::detail
