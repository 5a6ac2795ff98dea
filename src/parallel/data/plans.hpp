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

/// Lays tensors end to end and cuts them into nearly equal stretches of at most `most` elements.
/// Their number is a multiple of `ranks`; the last may be empty. `most`, and the cuts within a
/// tensor, are multiples of `granule`, and a stretch counts each piece rounded up to one.
std::vector<std::vector<Piece>> plan_stretches(std::span<const int64_t> sizes, int64_t ranks,
                                               int64_t most, int64_t granule);

}  // namespace accel::detail
