// Marks are lines in a job's standard error by which `accel run-rank` tells the launcher of a
// rank's failure or progress. mpirun alone never ends a failed job while one of its hosts cannot be
// reached. A mark holds the job's random token, so a program's own output is never taken for one.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace accel::detail {

/// Holds the job's token. The program does not get it.
inline constexpr const char* failure_token_variable = "ACCEL_FAILURE_TOKEN";

std::string make_failure_token();
std::string failure_mark(std::string_view token, int exit_code);

/// A mark for an answer to the roll call, or for a rank that ended early. `note` is not a number.
std::string note_mark(std::string_view token, std::string_view note);

class FailureMarkReader {
 public:
  explicit FailureMarkReader(std::string_view token);

  /// Returns the text without marks. It holds back what may be the start of one, until more text
  /// comes, or an empty text says that none will soon.
  std::string pass(std::string_view text);
  /// The exit code of the first rank that failed.
  [[nodiscard]] std::optional<int> exit_code() const { return exit_code_; }

  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }

 private:
  std::string start_;
  std::string held_;
  std::optional<int> exit_code_;
  std::vector<std::string> notes_;
};

}  // namespace accel::detail
