// mpirun never ends a failed job while one of its hosts cannot be reached. So a rank's wrapper
// tells the launcher of a failure itself, by a line in standard error that only they can know. Such
// lines also pass on the roll call.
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

/// `note` does not begin with a digit.
std::string note_mark(std::string_view token, std::string_view note);

class FailureMarkReader {
 public:
  explicit FailureMarkReader(std::string_view token);

  /// Returns the text without marks. It holds back what may be the start of one, until more text
  /// comes, or an empty text says that none will soon.
  std::string pass(std::string_view text);
  /// Of the first mark.
  [[nodiscard]] std::optional<int> exit_code() const { return exit_code_; }

  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }

 private:
  std::string start_;
  std::string held_;
  std::optional<int> exit_code_;
  std::vector<std::string> notes_;
};

}  // namespace accel::detail
