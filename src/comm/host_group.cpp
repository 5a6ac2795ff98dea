#include "comm/host_group.hpp"

#include "base/report.hpp"

namespace accel::detail {
namespace {

// Two cache lines, because processors fetch them in pairs.
constexpr int64_t counter_spacing = 128;

}  // namespace

std::unique_ptr<HostGroup> HostGroup::create(std::shared_ptr<Communicator> ranks, int job_rank,
                                             Seconds timeout) {
  std::unique_ptr<HostGroup> group(new HostGroup);
  group->ranks_ = std::move(ranks);
  group->timeout_ = timeout;
  group->job_ranks_ = group->ranks_->all_gather_number(job_rank);
  group->counters_ = group->allocate(group->size() * counter_spacing);
  return group->counters_ ? std::move(group) : nullptr;
}

std::atomic_ref<uint64_t> HostGroup::arrivals(int rank) const {
  return std::atomic_ref(
      *reinterpret_cast<uint64_t*>(counters_->data() + (rank * counter_spacing)));
}

void HostGroup::barrier() {
  const uint64_t count = arrivals(rank()).fetch_add(1) + 1;
  int arrived = 0;
  const auto all_arrived = [&] {
    while (arrived < size() && arrivals(arrived).load() >= count) ++arrived;
    return arrived == size();
  };
  const WaitResult result = wait_until(all_arrived, timeout_, &cancelled_);
  if (result == WaitResult::Ready) return;
  if (result == WaitResult::Cancelled) fail("a reduction was cancelled");
  std::vector<int> absent;
  for (int other = 0; other < size(); ++other) {
    if (arrivals(other).load() < count) absent.push_back(static_cast<int>(job_ranks_[other]));
  }
  fail("waited {:g} s for {} on this host. If that is only slow, raise the timeout option.",
       timeout_.count(), describe_ranks(absent));
}

void HostGroup::cancel() {
  cancelled_ = true;
  ranks_->cancel();
}

}  // namespace accel::detail
