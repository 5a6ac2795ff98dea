// Python's torch.optim.SparseAdam, which LibTorch lacks.
#pragma once

#include <torch/arg.h>
#include <torch/optim/optimizer.h>

#include <tuple>
#include <vector>

namespace accel {

struct SparseAdamOptions : torch::optim::OptimizerCloneableOptions<SparseAdamOptions> {
  using Betas = std::tuple<double, double>;

  SparseAdamOptions(double lr = 1e-3) : lr_(lr) {}

  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;
  [[nodiscard]] double get_lr() const override { return lr(); }
  void set_lr(double rate) override { lr(rate); }

  TORCH_ARG(double, lr);
  TORCH_ARG(Betas, betas) = { 0.9, 0.999 };
  TORCH_ARG(double, eps) = 1e-8;
  TORCH_ARG(bool, maximize) = false;
};

namespace detail {

/// The moments are dense, and have the weight's shape.
struct SparseAdamParamState : torch::optim::OptimizerCloneableParamState<SparseAdamParamState> {
  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;

  TORCH_ARG(int64_t, step) = 0;
  TORCH_ARG(at::Tensor, exp_avg);
  TORCH_ARG(at::Tensor, exp_avg_sq);
};

}  // namespace detail

/// Adam for weights with sparse gradients, such as those of `Embedding` and `EmbeddingBag` with
/// `sparse(true)`. A step changes only the rows that occur in the gradient, and only their moments.
class SparseAdam : public torch::optim::Optimizer {
 public:
  /// The constructors throw `Error` for an option out of range, or a weight that is sparse or
  /// complex.
  explicit SparseAdam(const std::vector<torch::optim::OptimizerParamGroup>& param_groups,
                      const SparseAdamOptions& defaults = {});
  explicit SparseAdam(std::vector<at::Tensor> params, const SparseAdamOptions& defaults = {})
      : SparseAdam({torch::optim::OptimizerParamGroup(std::move(params))}, defaults) {}

  /// Throws `Error` for an option out of range, or a weight that is sparse or complex. It hides
  /// `Optimizer::add_param_group`, which would replace the group's options by the defaults, as it
  /// does for any optimizer outside LibTorch.
  void add_param_group(  // NOLINT(*-shadowing-base-method): that one is not virtual.
      const torch::optim::OptimizerParamGroup& group);

  /// Throws `Error`, having changed nothing, if a gradient is dense.
  at::Tensor step(LossClosure closure = nullptr) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;
};

}  // namespace accel
