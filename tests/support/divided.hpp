// A transformer from accel's parallel layers, its twin from LibTorch's, and ways to compare them.
#pragma once

#include "support/training.hpp"

namespace accel::tests {

inline constexpr int64_t tiny_vocabulary = 12;

/// An embedding, four blocks and a head that is tied to the embedding, in float64. Both kinds have
/// the same weight names, and draw the same values.
torch::nn::Sequential make_parallel_transformer(bool recomputes = false);
torch::nn::Sequential make_plain_transformer();

/// Twelve rows of tokens. Some targets are to be ignored, and all in the first row.
Batch tokens_at(int64_t index);
at::Tensor plain_token_loss(const at::Tensor& logits, const at::Tensor& target);

/// Under the live Accelerator.
class DividedJob {
 public:
  explicit DividedJob(const MakeOptimizer& make_optimizer = make_adamw,
                      torch::nn::Sequential module = make_parallel_transformer());

  /// On this data rank's rows. Returns its loss.
  at::Tensor backward(int64_t index) const;  // NOLINT(*-nodiscard)
  /// One window, clipped to the norm 0.5. Returns the norm that it had.
  at::Tensor update(int64_t index) const;  // NOLINT(*-nodiscard)
  [[nodiscard]] AssertionResult has_weights_of(const torch::nn::Sequential& plain,
                                               double tolerance = 1e-10) const;

  torch::nn::Sequential net;
  std::unique_ptr<torch::optim::Optimizer> plain_optimizer;
  PreparedModel<torch::nn::Sequential> model;
  PreparedOptimizer optimizer;
};

/// The same updates in plain LibTorch.
struct Oracle {
  explicit Oracle(const MakeOptimizer& make_optimizer = make_adamw);
  at::Tensor update(int64_t index, int64_t window = 1);

  torch::nn::Sequential net;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
};

class DividedTest : public RankTest {
 protected:
  /// In weights and gradient norms, with SGD and AdamW.
  AssertionResult trains_like_one_process(const Options& options, bool recomputes = false);
  /// One process hands over to these options, and they hand back through each kind of checkpoint.
  AssertionResult exchanges_checkpoints(Options options);

 private:
  /// Each rank becomes a job of its own. Without MPI, all become replicas.
  void restart_alone();
};

}  // namespace accel::tests
