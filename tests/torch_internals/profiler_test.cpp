#include <thread>

#include "support/checks.hpp"
#include "torch_internals/profiler.hpp"

namespace accel::tests {
namespace {

using namespace detail;

using KinetoProfiler = FileTest;

TEST_F(KinetoProfiler, TracesSpansAndOperatorsOfAllThreadsAndRunsOnceAtATime) {
  start_profiler({});
  EXPECT_TRUE(refuses([] { start_profiler({}); }, {"a profiler is running"}));
  {
    const Span span(Phase::Data, "marked");
    at::ones({2}).sin();
  }
  std::thread([] { at::ones({2}).cos(); }).join();
  stop_profiler([&] { return write("trace.json", ""); });
  EXPECT_TRUE(
      contains(read_file(temp_dir() / "trace.json"), {"accel::marked", "aten::sin", "aten::cos"}));
}

TEST_F(KinetoProfiler, ThrowsWhereKinetoOnlyLogsThatItCannotWrite) {
  start_profiler({});
  const auto nowhere = [&] { return temp_dir() / "absent" / "trace.json"; };
  EXPECT_TRUE(refuses([&] { stop_profiler(nowhere); }, {"cannot write"}));
}

}  // namespace
}  // namespace accel::tests
