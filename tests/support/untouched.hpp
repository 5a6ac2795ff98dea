// C++ models that know nothing of accel, and a comparison with their training in one process.
#pragma once

#include "support/training.hpp"

namespace accel::tests {

/// From tokens to logits, in float64.
struct TokenModel : torch::nn::Module {
  static constexpr int64_t vocabulary = 14;
  static constexpr int64_t width = 12;

  virtual at::Tensor forward(const at::Tensor& tokens) = 0;
};

struct AttentionShape {
  enum class Mask : std::uint8_t { None, Causal, DenseCausal, Window, Learned };

  int64_t heads = 4;
  int64_t key_heads = 2;
  int64_t value_width = 3;
  Mask mask = Mask::Causal;
  /// Products and a softmax, in place of `scaled_dot_product_attention`.
  bool is_written_out = false;
  double dropout = 0;
};

/// An attention with grouped queries, and a gated MLP.
struct DecoderBlock : torch::nn::Module {
  explicit DecoderBlock(const AttentionShape& own);
  at::Tensor forward(at::Tensor x);

  AttentionShape shape;
  torch::nn::LayerNorm norm = nullptr;
  torch::nn::Linear query = nullptr, key = nullptr, value = nullptr, out = nullptr;
  torch::nn::Linear gate = nullptr, up = nullptr, down = nullptr;
  at::Tensor bias;
};

/// Four blocks, a skip connection around them, and a head that is tied to the embedding.
struct Decoder : TokenModel {
  using Between = std::function<at::Tensor(Decoder&, at::Tensor)>;

  /// `between` runs after the second block.
  explicit Decoder(const AttentionShape& shape = {}, Between between = nullptr);
  at::Tensor forward(const at::Tensor& tokens) override;

  Between between;
  int64_t calls = 0;
  torch::nn::Embedding table = nullptr;
  at::Tensor positions;
  torch::nn::ModuleList blocks;
};

using MakeModel = std::function<std::shared_ptr<TokenModel>()>;
MakeModel decoder(const AttentionShape& shape = {}, const Decoder::Between& between = nullptr);

/// Eight rows. The length is at most 16.
Batch sequences_at(int64_t index, int64_t length);
at::Tensor sequence_loss(const at::Tensor& logits, const at::Tensor& target);

class UntouchedTest : public RankTest {
 protected:
  /// One update for each length, and an evaluation after each. Compares losses, gradient norms and
  /// the last weights. A tolerance above 1e-6 trains in float32. Leaves the model in `net`.
  AssertionResult trains_like_one_process(const Options& options, const MakeModel& make = decoder(),
                                          const Numbers& lengths = {8, 8, 11},
                                          double tolerance = 1e-9);
  [[nodiscard]] Batch own_rows(const Batch& all) const;
  [[nodiscard]] Numbers sizes_of(const std::string& weight) const;

  std::shared_ptr<TokenModel> net;
};

}  // namespace accel::tests
