#include "parallel/plans.hpp"

#include <algorithm>

namespace accel::detail {

BucketPlan plan_buckets(std::span<const int64_t> sizes, int64_t capacity, int64_t alignment) {
  BucketPlan plan;
  plan.offsets.resize(sizes.size());
  for (size_t index = sizes.size(); index-- > 0;) {
    const int64_t offset = round_up(plan.total, alignment);
    plan.offsets[index] = offset;
    plan.total = offset + sizes[index];
    if (plan.buckets.empty() || plan.total - plan.buckets.back().elements.begin > capacity) {
      plan.buckets.push_back({.elements = {.begin = offset}, .members = {}});
    }
    plan.buckets.back().elements.end = plan.total;
    plan.buckets.back().members.push_back(index);
  }
  return plan;
}

std::vector<Range> divide_elements(std::span<const int64_t> sizes, int64_t ranks, int64_t rank,
                                   int64_t granule) {
  int64_t total = 0;
  for (const int64_t size : sizes) total += round_up(size, granule);
  const Range stretch = even_part(total, ranks, rank, granule);
  std::vector<Range> parts;
  int64_t offset = 0;
  for (const int64_t size : sizes) {
    parts.push_back({.begin = std::clamp<int64_t>(stretch.begin - offset, 0, size),
                     .end = std::clamp<int64_t>(stretch.end - offset, 0, size)});
    offset += round_up(size, granule);
  }
  return parts;
}

}  // namespace accel::detail
