// Optimizers as users write them, which know nothing of shards.
#pragma once

#include "support/training.hpp"

namespace accel::tests {

/// Makes its state in the constructor, as members, and saves it.
class WithMomentum : public torch::optim::Optimizer {
 public:
  explicit WithMomentum(const Weights& weights)
      : Optimizer(weights, std::make_unique<torch::optim::SGDOptions>(0.05)), weights_(weights) {
    for (const at::Tensor& weight : weights)
      momenta_.push_back(at::full_like(weight.detach(), 0.01));
  }

  at::Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_gradients;
    for (size_t index = 0; index < weights_.size(); ++index) {
      const at::Tensor& weight = weights_[index];
      if (!weight.grad().defined()) continue;
      momenta_[index] = 0.9 * momenta_[index].to(weight.device()) + weight.grad();
      weight.sub_(direction(momenta_[index], weights_), 0.05);
    }
    return {};
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    for (size_t index = 0; index < momenta_.size(); ++index)
      archive.write(std::to_string(index), momenta_[index], /*is_buffer=*/true);
  }
  void load(torch::serialize::InputArchive& archive) override {
    for (size_t index = 0; index < momenta_.size(); ++index) {
      momenta_[index].reset();
      archive.read(std::to_string(index), momenta_[index], /*is_buffer=*/true);
    }
  }

 private:
  [[nodiscard]] virtual at::Tensor direction(const at::Tensor& momentum,
                                             const Weights& /*all*/) const {
    return momentum;
  }

  Weights weights_;
  std::vector<at::Tensor> momenta_;
};

/// Says truly that it is element-wise, but its state is full-size from the start.
struct EarlyElementWise final : WithMomentum, ElementWiseOptimizer {
  using WithMomentum::WithMomentum;
};

/// The same, and nothing shows its state.
struct SecretElementWise final : WithMomentum, ElementWiseOptimizer {
  using WithMomentum::WithMomentum;
  void save(torch::serialize::OutputArchive& /*archive*/) const override {}
};

/// As Muon, it needs each matrix whole. As LAMB, it needs the norm of all gradients.
class Orthogonalising final : public WithMomentum {
 public:
  using WithMomentum::WithMomentum;

 private:
  [[nodiscard]] at::Tensor direction(const at::Tensor& momentum,
                                     const Weights& all) const override {
    at::Tensor squares = at::ones({}, momentum.options());
    for (const at::Tensor& weight : all) {
      if (weight.grad().defined()) squares += weight.grad().square().sum();
    }
    at::Tensor unit = momentum / squares.sqrt();
    if (unit.dim() != 2) return unit;
    unit = unit / (1 + unit.norm());
    return 1.5 * unit - 0.5 * unit.mm(unit.t()).mm(unit);
  }
};

template <typename Kind>
std::unique_ptr<torch::optim::Optimizer> make_own(const Weights& weights) {
  return std::make_unique<Kind>(weights);
}

}  // namespace accel::tests
