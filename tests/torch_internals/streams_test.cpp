#include <c10/core/StreamGuard.h>

#include "support/checks.hpp"
#include "torch_internals/streams.hpp"

namespace accel::tests {
namespace {

using namespace detail;

using GpuStreams = RankTest;

// The simulated GPU fails a test in which two streams race, or freed memory may be in use.
TEST_F(GpuStreams, AreOrderedByEventsAndKeepRecordedMemory) {
  select_device(device());
  const c10::Stream main = current_stream(device());
  const c10::Stream side = make_side_stream(device());
  EXPECT_NE(side, main);
  auto input = at::ones({2}, at::device(device()));
  mark(main).block(side);
  const c10::StreamGuard on_side(side);
  EXPECT_EQ(current_stream(device()), side);
  const auto doubled = input + input;
  record_use(input, side);
  input.reset();
  EXPECT_EQ(numbers_of(doubled), (Numbers{2, 2}));
}

}  // namespace
}  // namespace accel::tests
