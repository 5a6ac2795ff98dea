// Plans for gradient buckets, and for splitting an update across ranks.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/integers.hpp"

namespace accel::detail {

struct BucketPlan {
  struct Bucket {
    Range elements;               ///< Within one buffer that holds all buckets.
    std::vector<size_t> members;  ///< Indices of tensors.
  };
  std::vector<Bucket> buckets;
  std::vector<int64_t> offsets;  ///< Each tensor's start in the buffer.
  int64_t total = 0;
};

/// Packs tensors into buckets, last first, which is roughly the order of backward. Each tensor
/// starts at a multiple of `alignment`. Only a bucket of one tensor may exceed `capacity`.
BucketPlan plan_buckets(std::span<const int64_t> sizes, int64_t capacity, int64_t alignment);

/// Cuts the concatenated tensors into nearly equal chunks of at most `most` elements. The number of
/// chunks is a multiple of `ranks`; the last may be empty. `most` and the cuts within a tensor are
/// multiples of `granule`, and each piece counts as rounded up to such a multiple.
std::vector<std::vector<Piece>> plan_update_chunks(std::span<const int64_t> sizes, int64_t ranks,
                                                   int64_t most, int64_t granule);

}  // namespace accel::detail
