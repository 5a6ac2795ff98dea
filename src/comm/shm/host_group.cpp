#include "comm/shm/host_group.hpp"

#include <cstring>

#include "base/phases.hpp"

namespace accel::detail {
namespace {

// A rank's counter and its two mailboxes. Processors fetch cache lines in pairs, so no less.
constexpr int64_t counter_spacing = 128;
constexpr uint32_t polls_per_progress = 256;

}  // namespace

std::unique_ptr<HostGroup> HostGroup::create(std::shared_ptr<HostTransport> ranks) {
  std::unique_ptr<HostGroup> group(new HostGroup);
  group->ranks_ = std::move(ranks);
  group->counters_ = group->allocate(group->size() * counter_spacing);
  return group->counters_ ? std::move(group) : nullptr;
}

std::atomic_ref<uint64_t> HostGroup::arrivals(int rank) const {
  return std::atomic_ref(
      *reinterpret_cast<uint64_t*>(counters_->data() + (rank * counter_spacing)));
}

void HostGroup::barrier() {
  ranks_->require_in_step();
  const InPhase phase(Phase::Communication);
  const uint64_t count = arrivals(rank()).fetch_add(1) + 1;
  int arrived = 0;
  uint32_t polls = 0;
  ranks_->wait_for([&] {
    // The absent rank may be waiting for a message that the host program started on this one.
    if (++polls % polls_per_progress == 0) ranks_->make_progress();
    while (arrived < size() && arrivals(arrived).load() >= count) ++arrived;
    return arrived == size();
  });
}

void HostGroup::exchange(void* whole, const void* part, size_t bytes) {
  // Mailboxes alternate. One is written again two barriers later, when all have read it.
  const size_t offset = sizeof(uint64_t) + (arrivals(rank()).load() % 2 * most_exchanged_bytes);
  const auto mailbox = [&](int owner) {
    return counters_->data() + (owner * counter_spacing) + offset;
  };
  std::memcpy(mailbox(rank()), part, bytes);
  barrier();
  for (int other = 0; other < size(); ++other) {
    std::memcpy(static_cast<std::byte*>(whole) + (other * bytes), mailbox(other), bytes);
  }
}

}  // namespace accel::detail
