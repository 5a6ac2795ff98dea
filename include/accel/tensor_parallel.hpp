// Tensor-parallel layers, whose weights `prepare` splits across `tp_size` ranks. Their forward and
// backward are then collective among those ranks. Before `prepare`, and with a `tp_size` of 1, they
// act as the LibTorch layers that they derive from.
#pragma once

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/options/loss.h>

namespace accel {

namespace detail {
struct TensorGroup;
[[noreturn]] void refuse_archive_of_slices();

template <typename Base>
class Divisible : public Base {
 public:
  using Base::Base;

  /// `save` and `load` throw once the layer is split, since it holds only this rank's slices.
  void save(torch::serialize::OutputArchive& archive) const override {
    if (group_) refuse_archive_of_slices();
    Base::save(archive);
  }
  void load(torch::serialize::InputArchive& archive) override {
    if (group_) refuse_archive_of_slices();
    Base::load(archive);
  }

 protected:
  /// The layer's tensor-parallel ranks. Null until `prepare` splits the layer.
  [[nodiscard]] const std::shared_ptr<const TensorGroup>& group() const { return group_; }

 private:
  friend std::shared_ptr<const TensorGroup>& group_of(Divisible& layer) { return layer.group_; }

  std::shared_ptr<const TensorGroup> group_;
};
}  // namespace detail

struct ColumnParallelOptions {
  /// For a fused layer, the widths of its concatenated outputs, such as query, key and value. Each
  /// is split on its own, so a rank's output has its slice of the first, then of the second, and so
  /// on.
  std::vector<int64_t> parts{};
  /// Whether all ranks get the whole output. By default each gets its slice of the last dim.
  bool gather_output = false;
};

/// A `Linear` that is split along `out_features`. Each rank takes the whole input, and computes its
/// slice of the output's features.
class ColumnParallelLinearImpl : public detail::Divisible<torch::nn::LinearImpl> {
 public:
  ColumnParallelLinearImpl(int64_t in_features, int64_t out_features,
                           ColumnParallelOptions parallel = {})
      : ColumnParallelLinearImpl({in_features, out_features}, std::move(parallel)) {}
  explicit ColumnParallelLinearImpl(const torch::nn::LinearOptions& linear,
                                    ColumnParallelOptions parallel = {});

  // NOLINTNEXTLINE(*-shadowing-base-method): LibTorch's forward is not virtual.
  at::Tensor forward(const at::Tensor& input);
  std::shared_ptr<Module> clone(const std::optional<at::Device>& device = {}) const override;

  ColumnParallelOptions parallel_options;
};
TORCH_MODULE(ColumnParallelLinear);

/// A `Linear` that is split along `in_features`. Each rank takes its slice of the input's features,
/// as a `ColumnParallelLinear` returns it, and all ranks get the whole output.
class RowParallelLinearImpl : public detail::Divisible<torch::nn::LinearImpl> {
 public:
  using Divisible::Divisible;

  // NOLINTNEXTLINE(*-shadowing-base-method)
  at::Tensor forward(const at::Tensor& input);
  std::shared_ptr<Module> clone(const std::optional<at::Device>& device = {}) const override;
};
TORCH_MODULE(RowParallelLinear);

/// An `Embedding` whose rows are split across the ranks. All ranks get the whole output. `prepare`
/// cannot split it with `max_norm` or `scale_grad_by_freq`. With `sparse`, each rank keeps all
/// rows.
class VocabParallelEmbeddingImpl : public detail::Divisible<torch::nn::EmbeddingImpl> {
 public:
  using Divisible::Divisible;

  // NOLINTNEXTLINE(*-shadowing-base-method)
  at::Tensor forward(const at::Tensor& tokens);
  /// Applies an output layer that is tied to this embedding. It acts as a `ColumnParallelLinear`.
  at::Tensor logits(const at::Tensor& input);
  std::shared_ptr<Module> clone(const std::optional<at::Device>& device = {}) const override;
};
TORCH_MODULE(VocabParallelEmbedding);

/// LibTorch's cross-entropy, for `logits` [..., classes] and `target` [...]. The logits may cover
/// all `vocab_size` classes, or only this rank's slice of them. Throws if `options` has a `weight`.
at::Tensor vocab_parallel_cross_entropy(
    const at::Tensor& logits, const at::Tensor& target, int64_t vocab_size,
    const torch::nn::functional::CrossEntropyFuncOptions& options = {});

/// With the option `sequence_parallel`, gives each tensor-parallel rank a slice of the positions
/// along `dim`. Every column-parallel layer of the model then gathers the sequence, and every
/// row-parallel layer splits it again. Code that sees the split sequence must treat each position
/// independently, as LayerNorm does. Without the option this layer returns its input.
class SplitSequenceImpl : public detail::Divisible<torch::nn::Cloneable<SplitSequenceImpl>> {
 public:
  explicit SplitSequenceImpl(int64_t sequence_dim = 1) : dim(sequence_dim) {}
  void reset() override {}
  at::Tensor forward(const at::Tensor& input);

  int64_t dim;
};
TORCH_MODULE(SplitSequence);

/// Undoes `SplitSequence`, for a model that does not end with a column-parallel layer.
class GatherSequenceImpl : public detail::Divisible<torch::nn::Cloneable<GatherSequenceImpl>> {
 public:
  void reset() override {}
  at::Tensor forward(const at::Tensor& input);
};
TORCH_MODULE(GatherSequence);

}  // namespace accel
