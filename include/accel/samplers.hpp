// Samplers for `DataLoaderOptions::sampler`. In a loader their order depends only on its seed and
// the epoch, so they resume exactly, on any number of ranks.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/data/samplers/base.h>

#include <optional>
#include <vector>

namespace accel {

namespace detail {

/// A sampler that draws a whole epoch's indices in `reset`, from LibTorch's global generator.
class ListingSampler : public torch::data::samplers::Sampler<> {
 public:
  /// Throws if `new_size` is set, since the sampler's weights or lengths fix its size.
  void reset(std::optional<size_t> new_size) override;
  std::optional<std::vector<size_t>> next(size_t batch_size) override;
  /// `save` and `load` store no position, since a resumed loader draws the same order again.
  void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  void load(torch::serialize::InputArchive& /*archive*/) override {}

 private:
  [[nodiscard]] virtual at::Tensor draw() const = 0;

  at::Tensor indices_;
  int64_t position_ = 0;
};

}  // namespace detail

struct WeightedRandomSamplerOptions {
  /// Samples per epoch. By default as many as there are weights.
  std::optional<int64_t> num_samples{};
  bool replacement = true;
};

/// Draws sample i with a probability proportional to `weights[i]`.
class WeightedRandomSampler final : public detail::ListingSampler {
 public:
  /// Throws unless `weights` is a vector of finite, non-negative numbers. One must be positive, or
  /// without replacement `num_samples` of them.
  explicit WeightedRandomSampler(const at::Tensor& weights,
                                 WeightedRandomSamplerOptions options = {});

 private:
  [[nodiscard]] at::Tensor draw() const override;

  at::Tensor weights_;
  int64_t samples_;
  bool replacement_;
};

struct LengthBucketSamplerOptions {
  /// How many buckets' worth of samples are sorted by length together. More means less padding and
  /// less randomness.
  int64_t buckets_per_pool = 50;
};

/// Yields each sample once, in shuffled buckets of samples with similar lengths.
class LengthBucketSampler final : public detail::ListingSampler {
 public:
  /// `lengths` has each sample's length. Make `bucket_size` the global batch size, or a multiple of
  /// it. A resumed job keeps the `bucket_size` and `buckets_per_pool` of its checkpoint.
  LengthBucketSampler(const at::Tensor& lengths, int64_t bucket_size,
                      LengthBucketSamplerOptions options = {});

  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  [[nodiscard]] at::Tensor draw() const override;
  void require_sizes() const;

  at::Tensor lengths_;
  int64_t bucket_size_;
  int64_t buckets_per_pool_;
};

}  // namespace accel
