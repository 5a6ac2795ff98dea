// Lines for people, which share a terminal with a status line. Any thread may write.
#pragma once

#include <cstdio>
#include <string>
#include <string_view>

namespace accel::detail {

/// A rank's streams are pipes and pseudo-terminals of its launcher's, whatever is behind those. So
/// `accel launch` tells it in this variable.
inline constexpr const char* terminal_variable = "ACCEL_TERMINAL";
/// The value for the children of this process.
std::string describe_terminal();

/// The width of the terminal that shows standard error, or 0 if there is none.
int terminal_columns();

/// To stdout or stderr, in one piece so that ranks do not interleave. It adds the line's end.
void write_line(std::FILE* stream, std::string_view text);

/// Keeps the text below all lines until the next call. Needs a terminal.
void show_status(std::string text);

}  // namespace accel::detail
