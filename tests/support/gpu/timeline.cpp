#include "support/gpu/timeline.hpp"

#include <gtest/gtest.h>

#include <algorithm>

namespace accel::tests {
namespace {

void merge(Timeline::Clock& clock, const Timeline::Clock& other) {
  std::ranges::transform(clock, other, clock.begin(), std::ranges::max);
}

}  // namespace

Timeline& Timeline::instance() {
  static auto* const timeline = new Timeline;
  return *timeline;
}

Timeline::Clock& Timeline::clock_of(int stream) {
  merge(clocks_.at(stream), host_);
  return clocks_.at(stream);
}

void Timeline::allocate(const std::byte* first, size_t bytes, int stream) {
  const std::scoped_lock lock(mutex_);
  blocks_[first] = {.bytes = bytes, .stream = stream};
}

void Timeline::free(const std::byte* first) {
  const std::scoped_lock lock(mutex_);
  const Block block = std::move(blocks_.extract(first).mapped());
  for (const auto& [place, use] : block.uses) {
    const int stream = std::get<int>(place);
    if (block.recorded.contains(stream) || use.time <= clock_of(block.stream).at(stream)) continue;
    ADD_FAILURE() << "stream " << block.stream << " may reuse memory during " << use.by
                  << " on stream " << stream;
    return;
  }
}

void Timeline::record(const std::byte* first, int stream) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = blocks_.find(first); found != blocks_.end()) {
    found->second.recorded.insert(stream);
  }
}

void Timeline::use(const std::byte* first, size_t bytes, int stream, bool writes,
                   std::string_view by) {
  const std::scoped_lock lock(mutex_);
  const auto next = blocks_.upper_bound(first);
  if (next == blocks_.begin() ||
      first + bytes > std::prev(next)->first + std::prev(next)->second.bytes) {
    ADD_FAILURE() << by << " uses memory that is not the device's";
    return;
  }
  Block& block = std::prev(next)->second;
  Clock& clock = clock_of(stream);
  for (const auto& [place, use] : block.uses) {
    const auto [begin, end, other, wrote] = place;
    if (!(writes || wrote) || end <= first || begin >= first + bytes) continue;
    if (use.time <= clock.at(other)) continue;
    ADD_FAILURE() << by << " on stream " << stream << " races with " << use.by << " on stream "
                  << other;
    break;
  }
  block.uses[{first, first + bytes, stream, writes}] = {++clock.at(stream), std::string(by)};
  if (stream != 0) ++side_uses_;
}

Timeline::Clock Timeline::mark(int stream) {
  const std::scoped_lock lock(mutex_);
  return clock_of(stream);
}

void Timeline::wait(int stream, const Clock& event) {
  const std::scoped_lock lock(mutex_);
  merge(clock_of(stream), event);
}

void Timeline::wait_on_host(const Clock& event) {
  const std::scoped_lock lock(mutex_);
  merge(host_, event);
}

int64_t Timeline::side_uses() {
  const std::scoped_lock lock(mutex_);
  return side_uses_;
}

}  // namespace accel::tests
