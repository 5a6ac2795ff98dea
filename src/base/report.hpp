// Errors and warnings, labelled with this process's rank.
#pragma once

#include <accel/error.hpp>

#include <fmt/format.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace accel::detail {

/// Sets the rank that messages name, or none in a single process.
void set_reporting_rank(std::optional<int> rank);

/// The message behind "accel: " or "accel (rank N): ".
std::string labelled(std::string_view message);

/// Removes the label that `labelled` adds, to quote one error inside another.
std::string_view without_label(std::string_view message);

[[noreturn]] void throw_error(std::string_view message);

/// Throws an `Error` with the formatted message.
template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw_error(fmt::format(format, std::forward<Args>(args)...));
}

/// Writes one line to standard error, in one piece so that ranks do not interleave.
void warn(std::string_view message);

/// A warning about something that all ranks do alike. Only rank 0 prints it, and only once.
class OneTimeWarning {
 public:
  void operator()(std::string_view message);

 private:
  bool given_ = false;
};

/// "rank 3" or "ranks 0-2, 5", from ascending ranks.
std::string describe_ranks(std::span<const int> ranks);

}  // namespace accel::detail
