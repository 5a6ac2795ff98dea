// Orders for `DataLoaderOptions::sampler`. Under a loader they depend only on its seed and the
// epoch, so they resume exactly, on any number of ranks.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/data/samplers/base.h>

#include <optional>
#include <vector>

namespace accel {

namespace detail {

/// Draws a whole epoch's indices in `reset`, from LibTorch's global generator.
class ListingSampler : public torch::data::samplers::Sampler<> {
 public:
  /// Throws if given a size: the sampler has one entry per sample.
  void reset(std::optional<size_t> new_size) override;
  std::optional<std::vector<size_t>> next(size_t batch_size) override;
  /// They store no position, since a loader finds it by drawing the order again.
  void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  void load(torch::serialize::InputArchive& /*archive*/) override {}

 private:
  [[nodiscard]] virtual at::Tensor draw() const = 0;

  at::Tensor indices_;
  int64_t position_ = 0;
};

}  // namespace detail

struct WeightedRandomSamplerOptions {
  /// In an epoch. By default as many as there are weights.
  std::optional<int64_t> num_samples{};
  bool replacement = true;
};

/// Draws sample i with a probability proportional to `weights[i]`.
class WeightedRandomSampler final : public detail::ListingSampler {
 public:
  /// Throws unless the weights are a vector of finite numbers, none negative and enough positive.
  explicit WeightedRandomSampler(const at::Tensor& weights,
                                 WeightedRandomSamplerOptions options = {});

 private:
  [[nodiscard]] at::Tensor draw() const override;

  at::Tensor weights_;
  int64_t samples_;
  bool replacement_;
};

struct LengthBucketSamplerOptions {
  /// How many buckets' samples are sorted together. More means less padding and less randomness.
  int64_t buckets_per_pool = 50;
};

/// Yields each sample once, in shuffled buckets of samples with similar lengths.
class LengthBucketSampler final : public detail::ListingSampler {
 public:
  /// `lengths` has a number per sample. Make `bucket_size` the batch size over all ranks, or a
  /// multiple of it. A resumed job keeps the saved job's sizes.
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
