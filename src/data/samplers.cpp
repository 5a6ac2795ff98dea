#include <accel/samplers.hpp>

#include <ATen/Functions.h>
#include <torch/serialize/archive.h>

#include "base/report.hpp"
#include "torch_internals/tensors.hpp"

namespace accel {

using detail::fail;

void detail::ListingSampler::reset(std::optional<size_t> new_size) {
  if (new_size) fail("this sampler has one entry per sample, so reset() takes no new size");
  indices_ = draw().contiguous();
  position_ = 0;
}

std::optional<std::vector<size_t>> detail::ListingSampler::next(size_t batch_size) {
  if (!indices_.defined()) reset(std::nullopt);
  const auto count = std::min<size_t>(batch_size, indices_.numel() - position_);
  if (count == 0) return std::nullopt;
  const int64_t* first = indices_.const_data_ptr<int64_t>() + position_;
  position_ += static_cast<int64_t>(count);
  return std::vector<size_t>(first, first + count);
}

WeightedRandomSampler::WeightedRandomSampler(const at::Tensor& weights,
                                             WeightedRandomSamplerOptions options)
    : samples_(options.num_samples.value_or(weights.defined() ? weights.numel() : 0)),
      replacement_(options.replacement) {
  if (!weights.defined() || weights.dim() != 1)
    fail("WeightedRandomSampler needs a vector of weights, but got {}", detail::describe(weights));
  weights_ = weights.detach().to(at::kCPU, at::kDouble, /*non_blocking=*/false, /*copy=*/true);
  if (const auto bad = (~weights_.isfinite() | (weights_ < 0)).nonzero(); bad.numel() > 0) {
    const auto index = bad[0].item<int64_t>();
    fail("WeightedRandomSampler needs finite weights of 0 or more, but weight {} is {}", index,
         weights_[index].item<double>());
  }
  if (samples_ < 1) fail("WeightedRandomSampler needs 1 sample or more, not {}", samples_);
  const auto positive = weights_.count_nonzero().item<int64_t>();
  if (positive < (replacement_ ? 1 : samples_)) {
    fail("WeightedRandomSampler cannot draw {} samples{}, since only {} weights are positive",
         samples_, replacement_ ? "" : " without replacement", positive);
  }
  weights_ /= weights_.max();
}

// LibTorch's multinomial takes no more than 2^24 weights.
at::Tensor WeightedRandomSampler::draw() const {
  if (!replacement_) {
    // Each sample arrives after an exponential wait whose rate is its weight.
    const auto waits = at::empty_like(weights_).exponential_() / weights_;
    return waits.argsort(/*stable=*/true).slice(0, 0, samples_);
  }
  const auto ends = weights_.cumsum(0);
  return at::searchsorted(ends / ends[-1], at::rand({samples_}, at::kDouble), /*out_int32=*/false,
                          /*right=*/true);
}

LengthBucketSampler::LengthBucketSampler(const at::Tensor& lengths, int64_t bucket_size,
                                         LengthBucketSamplerOptions options)
    : bucket_size_(bucket_size), buckets_per_pool_(options.buckets_per_pool) {
  if (!lengths.defined() || lengths.dim() != 1)
    fail("LengthBucketSampler needs a vector of lengths, but got {}", detail::describe(lengths));
  lengths_ = lengths.detach().cpu().clone();
  require_sizes();
}

void LengthBucketSampler::require_sizes() const {
  if (bucket_size_ >= 1 && buckets_per_pool_ >= 1) return;
  fail("LengthBucketSampler needs a bucket_size and buckets_per_pool of 1 or more, not {} and {}",
       bucket_size_, buckets_per_pool_);
}

at::Tensor LengthBucketSampler::draw() const {
  const int64_t samples = lengths_.numel();
  const int64_t buckets = samples / bucket_size_;
  const auto order = at::randperm(samples, at::kLong);
  if (buckets == 0) return order;
  // The samples that fill no bucket come last, so that batches begin where buckets do.
  const auto bucketed = order.slice(0, 0, buckets * bucket_size_);
  for (const at::Tensor& pool : bucketed.split(std::min(buckets, buckets_per_pool_) * bucket_size_))
    pool.copy_(pool.index_select(0, lengths_.index_select(0, pool).argsort(/*stable=*/true)));
  bucketed.copy_(
      bucketed.view({buckets, -1}).index_select(0, at::randperm(buckets, at::kLong)).flatten());
  return order;
}

void LengthBucketSampler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("bucket_size", c10::IValue(bucket_size_));
  archive.write("buckets_per_pool", c10::IValue(buckets_per_pool_));
}

void LengthBucketSampler::load(torch::serialize::InputArchive& archive) {
  c10::IValue value;
  archive.read("bucket_size", value);
  bucket_size_ = value.toInt();
  archive.read("buckets_per_pool", value);
  buckets_per_pool_ = value.toInt();
  require_sizes();
}

}  // namespace accel
