// The compiled part of <accel/testing.hpp>, which does not need GoogleTest.
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace accel::testing {

struct RunOptions {
  /// After this time the command is killed, with its process group.
  std::chrono::duration<double> timeout = std::chrono::minutes(3);
  /// Environment variables to set. `std::nullopt` unsets one.
  std::map<std::string, std::optional<std::string>> environment{};
  /// The working directory; by default the caller's.
  std::filesystem::path directory{};
  /// The command's standard input.
  std::string input{};
};

struct RunResult {
  /// If a signal ended the command, 128 plus the signal's number, as in a shell.
  int exit_code = 0;
  bool timed_out = false;
  std::string output;  ///< Standard output.
  std::string errors;  ///< Standard error.
};

/// Runs a program with its arguments, without a shell. Throws if it cannot be started.
RunResult run(const std::vector<std::string>& command, const RunOptions& options = {});

/// Runs `accel launch --num_processes N ARGUMENTS...`, without the user's default config file.
RunResult launch(int num_processes, const std::vector<std::string>& arguments,
                 const RunOptions& options = {});

/// A TCP port that was free on the loopback address a moment ago.
int free_port();

}  // namespace accel::testing

namespace accel::detail {

class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

/// These read the environment, and so need no `Accelerator`.
int launched_rank();
int launched_ranks();
bool runs_slow_tests();

/// Collective. Describes how `tensor` differs between the ranks. Empty if it is the same on all.
std::string difference_between_ranks(const at::Tensor& tensor);

}  // namespace accel::detail
