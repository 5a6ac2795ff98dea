// How gradients are packed for transport, and how an update is divided among ranks.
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
  std::vector<int64_t> offsets;  ///< Of each tensor, in that buffer.
  int64_t total = 0;
};

/// Packs tensors of these sizes, last first, since that is roughly the order in which backward
/// reaches them. Each starts at a multiple of `alignment`. A bucket exceeds `capacity` only if it
/// has one member.
BucketPlan plan_buckets(std::span<const int64_t> sizes, int64_t capacity, int64_t alignment);

/// The elements of each tensor that fall to `rank` when all are laid end to end and cut into
/// `ranks` nearly equal stretches. Within a tensor, cuts are at multiples of `granule`.
std::vector<Range> divide_elements(std::span<const int64_t> sizes, int64_t ranks, int64_t rank,
                                   int64_t granule);

}  // namespace accel::detail
