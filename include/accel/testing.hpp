// Help for GoogleTest suites that run on several ranks, or that start jobs. The CMake function
// `accel_add_test` registers such a suite with ctest.
#pragma once

#include <accel/accelerator.hpp>

#include <gtest/gtest.h>

#include <accel/detail/test_tools.hpp>

/// Each `ACCEL_REQUIRE_*` macro skips the test unless its requirement is met.
#define ACCEL_REQUIRE_CUDA() ACCEL_DETAIL_REQUIRE(::accel::is_cuda_available(), "a GPU")
#define ACCEL_REQUIRE_MULTI_GPU()                                                         \
  ACCEL_DETAIL_REQUIRE(::accel::is_cuda_available() && ::torch::cuda::device_count() > 1, \
                       "several GPUs")
#define ACCEL_REQUIRE_FP8() \
  ACCEL_DETAIL_REQUIRE(::accel::check_cuda_fp8_capability(), "a GPU with fp8 products")
/// Skips the test unless the job has at least `count` ranks.
#define ACCEL_REQUIRE_RANKS(count) \
  ACCEL_DETAIL_REQUIRE(::accel::detail::launched_ranks() >= (count), "at least " #count " ranks")
/// Skips the test unless the environment variable RUN_SLOW is true. A value that is neither true
/// nor false fails the test.
#define ACCEL_REQUIRE_SLOW() ACCEL_DETAIL_REQUIRE(::accel::detail::runs_slow_tests(), "RUN_SLOW=1")

#define ACCEL_DETAIL_REQUIRE(condition, need)        \
  do {                                               \
    if (!(condition)) GTEST_SKIP() << "needs " need; \
  } while (false)

namespace accel::testing {

/// Gives each test, on each rank, an empty folder that is removed afterwards.
class TempDirTest : public ::testing::Test {
 protected:
  [[nodiscard]] const std::filesystem::path& temp_dir() const { return folder_.path(); }

 private:
  detail::TemporaryFolder folder_;
};

/// Collective. Whether `tensor` has the same dtype, shape and bits on all ranks. For `EXPECT_TRUE`.
inline ::testing::AssertionResult same_on_all_ranks(const at::Tensor& tensor) {
  const std::string difference = detail::difference_between_ranks(tensor);
  if (difference.empty()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << difference;
}

/// Call it from `main` in place of `RUN_ALL_TESTS()`. Only rank 0 lists the tests that pass. A rank
/// stops at its first failed test, since the others could be left waiting for it. If every test was
/// skipped it returns 77, which `accel_add_test` reports as skipped.
inline int run_all_tests() {
  struct FailurePrinter : ::testing::EmptyTestEventListener {
    void OnTestPartResult(const ::testing::TestPartResult& result) override {
      if (!result.failed()) return;
      std::ostringstream text;
      text << "rank " << detail::launched_rank() << ": " << result << '\n';
      std::cerr << text.str();
    }
  };
  ::testing::UnitTest& tests = *::testing::UnitTest::GetInstance();
  if (detail::launched_ranks() > 1) ::testing::GTEST_FLAG(fail_fast) = true;
  if (detail::launched_rank() > 0) {
    delete tests.listeners().Release(tests.listeners().default_result_printer());
    tests.listeners().Append(new FailurePrinter);
  }
  const int result = RUN_ALL_TESTS();
  const bool all_skipped = tests.skipped_test_count() > 0 && tests.successful_test_count() == 0;
  return result == 0 && all_skipped ? 77 : result;
}

}  // namespace accel::testing
