#include "data/batch_plan.hpp"

#include <algorithm>

#include "base/integers.hpp"

namespace accel::detail {
namespace {

int64_t batches_before_start(const BatchPlan& plan) {
  return std::ranges::upper_bound(plan.batch_ends, plan.start) - plan.batch_ends.begin();
}

Share sampled_share(const BatchPlan& plan, int64_t batch) {
  const int64_t count = std::ssize(plan.batch_ends);
  const int64_t index = batch % count;
  const int64_t begin = index == 0 ? 0 : plan.batch_ends[index - 1];
  const int64_t rows = plan.batch_ends[index] - begin;
  if (batch < count) return {.first = begin, .rows = rows, .real = rows};
  return {.first = (batch / count * plan.samples) + begin, .rows = rows, .real = 0};
}

}  // namespace

int64_t BatchPlan::rounds() const {
  const bool sampled = !batch_ends.empty();
  const int64_t left = sampled ? std::ssize(batch_ends) - batches_before_start(*this)
                               : std::max<int64_t>(samples - start, 0);
  const int64_t per_round = sampled ? ranks : ranks * batch_size;
  return tail == Tail::Drop ? left / per_round : divide_up(left, per_round);
}

Share BatchPlan::share(int64_t round, int64_t rank) const {
  const int64_t batch = (round * ranks) + rank;
  Share result;
  if (batch_ends.empty()) {
    result.first = start + (batch * batch_size);
    result.rows = batch_size;
    result.real = std::clamp<int64_t>(samples - result.first, 0, batch_size);
  } else {
    result = sampled_share(*this, batches_before_start(*this) + batch);
  }
  if (tail == Tail::Drop && round >= rounds()) result.real = 0;
  if (tail != Tail::Pad || samples == 0) result.rows = result.real;
  return result;
}

int64_t BatchPlan::batches_of(int64_t rank) const {
  const int64_t count = rounds();
  return count > 0 && share(count - 1, rank).rows == 0 ? count - 1 : count;
}

int64_t BatchPlan::place_after(int64_t rounds) const {
  return std::min(samples, share(rounds, 0).first);
}

}  // namespace accel::detail
