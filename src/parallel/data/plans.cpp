#include "parallel/data/plans.hpp"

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

std::vector<std::vector<Piece>> plan_update_chunks(std::span<const int64_t> sizes, int64_t ranks,
                                                   int64_t most, int64_t granule) {
  int64_t total = 0;
  for (const int64_t size : sizes) total += round_up(size, granule);
  if (total == 0) return {};
  const int64_t count = round_up(divide_up(total, most), ranks);
  const int64_t length = round_up(divide_up(total, count), granule);
  std::vector<std::vector<Piece>> chunks(count);
  int64_t position = 0;
  for (size_t tensor = 0; tensor < sizes.size(); ++tensor) {
    for (int64_t begin = 0; begin < sizes[tensor];) {
      const int64_t end = std::min(sizes[tensor], begin + length - (position % length));
      chunks[position / length].push_back({tensor, {.begin = begin, .end = end}});
      position += round_up(end - begin, granule);
      begin = end;
    }
  }
  return chunks;
}

}  // namespace accel::detail
