// Layers whose weights `prepare` divides among `tp_size` ranks. Before that, and with a `tp_size`
// of 1, they are the LibTorch layers that they derive from. Once they are divided, forward and
// backward are collective among those ranks.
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

  /// These throw once it is divided, since its tensors are then only one rank's slices.
  void save(torch::serialize::OutputArchive& archive) const override {
    if (group_) refuse_archive_of_slices();
    Base::save(archive);
  }
  void load(torch::serialize::InputArchive& archive) override {
    if (group_) refuse_archive_of_slices();
    Base::load(archive);
  }

 protected:
  /// Null until it is divided.
  [[nodiscard]] const std::shared_ptr<const TensorGroup>& group() const { return group_; }

 private:
  friend std::shared_ptr<const TensorGroup>& group_of(Divisible& layer) { return layer.group_; }

  std::shared_ptr<const TensorGroup> group_;
};
}  // namespace detail

struct ColumnParallelOptions {
  /// The widths of outputs that lie side by side, such as query, key and value. Each is divided on
  /// its own, so a rank's output has its share of the first, then of the second, and so on.
  std::vector<int64_t> parts{};
  /// Gives all ranks the whole output, in place of their share of its last dim.
  bool gather_output = false;
};

/// Each rank computes a share of the output's features, from the whole input.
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

/// Takes each rank's share of the features, as a `ColumnParallelLinear` leaves them, and gives all
/// ranks the whole output.
class RowParallelLinearImpl : public detail::Divisible<torch::nn::LinearImpl> {
 public:
  using Divisible::Divisible;

  // NOLINTNEXTLINE(*-shadowing-base-method)
  at::Tensor forward(const at::Tensor& input);
  std::shared_ptr<Module> clone(const std::optional<at::Device>& device = {}) const override;
};
TORCH_MODULE(RowParallelLinear);

/// Each rank holds a share of the rows, and all get the whole output. `max_norm` and
/// `scale_grad_by_freq` cannot be divided. With `sparse` it stays whole on every rank.
class VocabParallelEmbeddingImpl : public detail::Divisible<torch::nn::EmbeddingImpl> {
 public:
  using Divisible::Divisible;

  // NOLINTNEXTLINE(*-shadowing-base-method)
  at::Tensor forward(const at::Tensor& tokens);
  /// An output layer that is tied to this one. It acts as a `ColumnParallelLinear`.
  at::Tensor logits(const at::Tensor& input);
  std::shared_ptr<Module> clone(const std::optional<at::Device>& device = {}) const override;
};
TORCH_MODULE(VocabParallelEmbedding);

/// LibTorch's cross-entropy, for `logits` [..., classes] and `target` [...]. The logits may be each
/// rank's share of `vocab_size` classes. The options cannot have a `weight`.
at::Tensor vocab_parallel_cross_entropy(
    const at::Tensor& logits, const at::Tensor& target, int64_t vocab_size,
    const torch::nn::functional::CrossEntropyFuncOptions& options = {});

/// Under the option `sequence_parallel`, leaves each rank a share of the positions along `dim`.
/// Every column layer of the model then gathers them, and every row layer divides them again. What
/// lies between must treat each position alone. Without the option it does nothing.
class SplitSequenceImpl : public detail::Divisible<torch::nn::Cloneable<SplitSequenceImpl>> {
 public:
  explicit SplitSequenceImpl(int64_t sequence_dim = 1) : dim(sequence_dim) {}
  void reset() override {}
  at::Tensor forward(const at::Tensor& input);

  int64_t dim;
};
TORCH_MODULE(SplitSequence);

/// Undoes `SplitSequence`, for a model that does not end with a column layer.
class GatherSequenceImpl : public detail::Divisible<torch::nn::Cloneable<GatherSequenceImpl>> {
 public:
  void reset() override {}
  at::Tensor forward(const at::Tensor& input);
};
TORCH_MODULE(GatherSequence);

}  // namespace accel
