#pragma once

#include "support/command.hpp"

namespace accel::tests {

/// Has two hosts, 10.77.0.1 and 10.77.0.2, which the file "hosts" lists with 2 slots each.
class TwoHostsTest : public CommandTest {
 protected:
  void SetUp() override;

  /// Runs the command on the first. `$SECOND_HOST` is a process on the second.
  testing::RunResult on_first_host(const Words& command, Variables variables = {});
  /// A shell script in which `accel` is the command, `on_second` runs one on the second host, and
  /// `on_each FLAGS PROGRAM...` starts a launcher on both, as $first and $second.
  testing::RunResult with_two_launchers(const std::string& script, const Words& arguments = {});
};

}  // namespace accel::tests
