// The models, optimizers, data and losses of a drawn program, in plain LibTorch. The oracle and the
// run through accel each build their own.
#pragma once

#include <torch/torch.h>

#include "drawn/program.hpp"

namespace accel::tests::drawn {

struct Mlp : torch::nn::Module {
  Mlp(const Program& program, int64_t inputs, int64_t outputs, uint64_t seed);
  at::Tensor forward(const at::Tensor& input);

  torch::nn::Linear body = nullptr;
  torch::nn::BatchNorm1d norm = nullptr;
  /// Only about one row in ten takes this layer, so a rank or a whole window may not use it.
  torch::nn::Linear rare = nullptr;
  torch::nn::Linear middle = nullptr;
  torch::nn::Linear head = nullptr;
  bool flattens;
  /// The type in which the last call computed.
  at::ScalarType computed_in = at::ScalarType::Undefined;
};

using Forward = std::function<at::Tensor(const at::Tensor&)>;
using Terms = std::vector<at::Tensor>;

struct Objects {
  /// Each `variant` has other initial weights.
  Objects(const Program& drawn, uint64_t variant);

  /// Does the actions that change the objects, and ignores the others.
  void apply(const Action& action, uint64_t variant);
  void update_average() const;

  [[nodiscard]] at::Tensor inputs(const at::Tensor& samples) const;
  [[nodiscard]] at::Tensor predict(const at::Tensor& samples) const;
  /// In evaluation mode and without gradients.
  [[nodiscard]] at::Tensor evaluate() const;
  /// The terms that get a `backward` each. In a GAN this is the generator's loss.
  [[nodiscard]] Terms loss(const at::Tensor& prediction, const at::Tensor& samples) const;
  [[nodiscard]] Terms critic_loss(const at::Tensor& prediction, const at::Tensor& samples) const;
  /// Of the model or the critic, with the gain.
  [[nodiscard]] std::vector<at::Tensor> weights_of(const Mlp& model) const;

  const Program& program;
  /// The last two may be null.
  std::shared_ptr<Mlp> net, critic, average;
  /// How a run calls each of them.
  Forward call_net, call_critic, call_average;
  at::Tensor gain;
  std::vector<std::unique_ptr<torch::optim::Optimizer>> optimizers;
  /// Of the first optimizer, or null.
  std::unique_ptr<torch::optim::StepLR> scheduler;

 private:
  void make_optimizers();
  void add_group(size_t optimizer, const std::vector<at::Tensor>& weights);

  std::set<std::string> left_out_;
  uint64_t heads_ = 0;
};

void set_trainable(const torch::nn::Module& module, bool is_trainable);

constexpr double max_norm = 0.7;
constexpr double value_limit = 0.15;

}  // namespace accel::tests::drawn
