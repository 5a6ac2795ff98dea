// Assertions and fixtures that all suites share.
#pragma once

#include <accel/testing.hpp>

#include <fmt/format.h>

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

namespace accel::tests {

using ::testing::AssertionResult;
using testing::same_on_all_ranks;
using Fragments = std::initializer_list<std::string_view>;
using Numbers = std::vector<int64_t>;

AssertionResult contains(std::string_view text, Fragments fragments);
/// Whether `work` throws an `accel::Error` whose message has all the fragments.
AssertionResult refuses(const std::function<void()>& work, Fragments fragments);
/// Same shape, and no element further off than `tolerance`, on whatever devices. NaN is never
/// close.
AssertionResult close(const at::Tensor& actual, const at::Tensor& expected,
                      double tolerance = 1e-12);
/// Whether the command exited with 0. Shows its output if not.
AssertionResult succeeded(const testing::RunResult& result);

/// That of the live Accelerator, or else the CPU.
c10::Device device();
at::Tensor on_device(const at::Tensor& tensor);

/// What `work` writes to standard error.
std::string errors_of(const std::function<void()>& work);
Numbers numbers_of(const at::Tensor& tensor);
Numbers count_to(int64_t end);

std::string read_file(const std::filesystem::path& path);

/// A suite with an Accelerator, which `restart` replaces by one with other options.
class RankTest : public ::testing::Test {
 protected:
  RankTest() { restart({}); }
  void restart(Options options);

  std::unique_ptr<Accelerator> accelerator;
  int rank = 0;
  int ranks = 1;
};

/// A suite with a temporary folder.
class FileTest : public testing::TempDirTest {
 protected:
  /// Returns the file's path.
  std::string write(const std::string& name, std::string_view contents);
};

}  // namespace accel::tests
