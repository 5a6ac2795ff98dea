// Output that shares a terminal with a status line, such as a progress bar. Any thread may write.
#pragma once

#include <cstdio>
#include <string>
#include <string_view>

namespace accel::detail {

/// Describes the user's terminal to a rank, whose own streams are only pipes to its launcher.
inline constexpr const char* terminal_variable = "ACCEL_TERMINAL";
/// The value of `terminal_variable` for the children of this process.
std::string describe_terminal();

/// The width of the terminal that shows standard error, or 0 if there is none.
int terminal_columns();

/// Writes the text and a newline to stdout or stderr, in one piece so that ranks do not interleave.
void write_line(std::FILE* stream, std::string_view text);

/// Shows the text below all other output until the next call. Needs a terminal.
void show_status(std::string text);

}  // namespace accel::detail
