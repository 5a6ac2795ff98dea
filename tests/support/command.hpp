#pragma once

#include "support/checks.hpp"

namespace accel::tests {

using Words = std::vector<std::string>;
using Variables = decltype(testing::RunOptions::environment);
/// Values by their path, such as "fsdp_config.fsdp_version".
using Shown = std::map<std::string, std::string>;

inline Words operator+(Words left, const Words& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

/// Runs the `accel` command in a temporary folder, which is also its home.
class CommandTest : public FileTest {
 protected:
  static std::string command_path();
  testing::RunResult run(const Words& words, Variables variables = {},
                         const std::string& input = {});
  testing::RunResult accel(Words words, Variables variables = {}, const std::string& input = {});

  /// `accel config show` on a file named config.yaml with these contents.
  testing::RunResult show(std::string_view contents, Words flags = {}, Variables variables = {});
};

/// Skips its tests unless Python has Accelerate.
class PythonTest : public CommandTest {
 protected:
  void SetUp() override;
};

Shown settings_in(const testing::RunResult& result);
/// Whether `accel config show` succeeded and printed at least these.
AssertionResult shows(const testing::RunResult& result, const Shown& expected);
/// Whether the command stopped with a message that has all the fragments.
AssertionResult rejected(const testing::RunResult& result, Fragments fragments);

}  // namespace accel::tests
