// Optimizers that LibTorch lacks. They work with or without an `Accelerator`. Under one, their
// state is sharded with the weights, and a checkpoint of it loads on any mesh.
#pragma once

#include <torch/arg.h>
#include <torch/optim/optimizer.h>

#include <tuple>
#include <vector>

namespace accel {
namespace detail {

void write_options(const torch::optim::OptimizerOptions& options,
                   torch::serialize::OutputArchive& archive);
void read_options(torch::optim::OptimizerOptions& options, torch::serialize::InputArchive& archive);

template <typename Options>
struct OwnOptions : torch::optim::OptimizerCloneableOptions<Options> {
  void serialize(torch::serialize::InputArchive& archive) override { read_options(*this, archive); }
  void serialize(torch::serialize::OutputArchive& archive) const override {
    write_options(*this, archive);
  }
  [[nodiscard]] double get_lr() const override { return static_cast<const Options&>(*this).lr(); }
  void set_lr(double rate) override { static_cast<Options&>(*this).lr(rate); }

 private:
  friend Options;
  OwnOptions() = default;
};

template <typename Options>
class OwnOptimizer : public torch::optim::Optimizer {
 public:
  /// These throw `Error` for an option out of range, or a weight that the optimizer cannot take.
  explicit OwnOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& param_groups,
                        const Options& defaults = {});
  explicit OwnOptimizer(std::vector<at::Tensor> params, const Options& defaults = {})
      : OwnOptimizer({torch::optim::OptimizerParamGroup(std::move(params))}, defaults) {}
  /// It hides `Optimizer::add_param_group`, which would replace the group's options by the
  /// defaults.
  void add_param_group(  // NOLINT(*-shadowing-base-method): that one is not virtual.
      const torch::optim::OptimizerParamGroup& group);

  /// Throws `Error`, having changed nothing, if a gradient is sparse.
  at::Tensor step(LossClosure closure = nullptr) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;
};

/// What a schedule-free optimizer keeps for each parameter group, as Python's does.
struct AverageProgress {
  int64_t k = 0;
  double weight_sum = 0;
  double lr_max = -1;
  bool train_mode = true;
};

/// Does nothing unless the optimizer is schedule-free.
void set_train_mode(torch::optim::Optimizer& optimizer, bool trains);

template <typename Options>
class ScheduleFree : public OwnOptimizer<Options> {
 public:
  using OwnOptimizer<Options>::OwnOptimizer;

  /// `eval` puts the averaged weights into the model, to evaluate or export them, and `train` those
  /// that training goes on from. After `prepare`, call these on the prepared optimizer.
  void train() { set_train_mode(*this, true); }
  void eval() { set_train_mode(*this, false); }
};

}  // namespace detail

struct MuonOptions : detail::OwnOptions<MuonOptions> {
  MuonOptions(double lr = 1e-3) : lr_(lr) {}

  TORCH_ARG(double, lr);
  TORCH_ARG(double, weight_decay) = 0.1;
  TORCH_ARG(double, momentum) = 0.95;
  TORCH_ARG(bool, nesterov) = true;
  TORCH_ARG(double, eps) = 1e-7;
  TORCH_ARG(int64_t, ns_steps) = 5;
  /// Python's `adjust_lr_fn="match_rms_adamw"`, with which AdamW's rates carry over.
  TORCH_ARG(bool, match_rms_adamw) = false;
};

/// Python's `torch.optim.Muon`. It takes only matrices, so give the other weights to AdamW.
class Muon : public detail::OwnOptimizer<MuonOptions> {
 public:
  using OwnOptimizer::OwnOptimizer;
};

struct AdamWScheduleFreeOptions : detail::OwnOptions<AdamWScheduleFreeOptions> {
  using Betas = std::tuple<double, double>;

  AdamWScheduleFreeOptions(double lr = 0.0025) : lr_(lr) {}

  detail::AverageProgress progress;
  TORCH_ARG(double, lr);
  TORCH_ARG(Betas, betas) = { 0.9, 0.999 };
  TORCH_ARG(double, eps) = 1e-8;
  TORCH_ARG(double, weight_decay) = 0;
  TORCH_ARG(int64_t, warmup_steps) = 0;
  TORCH_ARG(double, r) = 0;
  TORCH_ARG(double, weight_lr_power) = 2;
};

/// From "The Road Less Scheduled" (Defazio et al., 2024), as in Python's `schedulefree`.
class AdamWScheduleFree : public detail::ScheduleFree<AdamWScheduleFreeOptions> {
 public:
  using ScheduleFree::ScheduleFree;
};

struct SGDScheduleFreeOptions : detail::OwnOptions<SGDScheduleFreeOptions> {
  SGDScheduleFreeOptions(double lr = 1) : lr_(lr) {}

  detail::AverageProgress progress;
  TORCH_ARG(double, lr);
  TORCH_ARG(double, momentum) = 0.9;
  TORCH_ARG(double, weight_decay) = 0;
  TORCH_ARG(int64_t, warmup_steps) = 0;
  TORCH_ARG(double, r) = 0;
  TORCH_ARG(double, weight_lr_power) = 2;
};

class SGDScheduleFree : public detail::ScheduleFree<SGDScheduleFreeOptions> {
 public:
  using ScheduleFree::ScheduleFree;
};

struct LomoOptions : detail::OwnOptions<LomoOptions> {
  LomoOptions(double lr = 1e-3) : lr_(lr) {}

  TORCH_ARG(double, lr);
  TORCH_ARG(double, weight_decay) = 0;
  /// Clamps each element of a gradient to this magnitude. 0 is off.
  TORCH_ARG(double, clip_grad_value) = 0;
};

/// SGD without state, as in Python's `lomo_optim`. See `Accelerator::lomo_backward`.
class Lomo : public detail::OwnOptimizer<LomoOptions> {
 public:
  using OwnOptimizer::OwnOptimizer;
};

struct AdaLomoOptions : detail::OwnOptions<AdaLomoOptions> {
  using Pair = std::tuple<double, double>;

  AdaLomoOptions(double lr = 1e-3) : lr_(lr) {}

  TORCH_ARG(double, lr);
  /// What is added to squared gradients, and the least size of a weight that the rate is relative
  /// to.
  TORCH_ARG(Pair, eps) = { 1e-30, 1e-3 };
  TORCH_ARG(double, clip_threshold) = 1;
  TORCH_ARG(double, decay_rate) = -0.8;
  TORCH_ARG(double, weight_decay) = 0;
  TORCH_ARG(double, clip_grad_value) = 0;
};

/// `Lomo` with Adafactor's adaptive rates, which keep one number for each row and column.
class AdaLomo : public detail::OwnOptimizer<AdaLomoOptions> {
 public:
  using OwnOptimizer::OwnOptimizer;
};

}  // namespace accel
