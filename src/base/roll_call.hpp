// Ranks that have not met yet cannot tell that one of them has ended. So each tells its wrapper how
// far it has got, and the wrappers tell the launcher.
#pragma once

#include "base/process.hpp"

namespace accel::detail {

inline constexpr const char* roll_call_variable = "ACCEL_ROLL_CALL";
/// Each answer is one letter.
inline constexpr std::string_view is_connecting = "c";
inline constexpr std::string_view has_connected = "d";
inline constexpr std::string_view has_borrowed = "b";
/// From the first `should_stop()`, and from the end of its Accelerator.
inline constexpr std::string_view can_stop = "s";
inline constexpr std::string_view cannot_stop = "t";

/// The variable's value for a pipe of this process. It works even if a script closes descriptors.
std::string roll_call_address(const Pipe& pipe);

/// Does nothing without a wrapper.
void answer_roll_call(const Environment& environment, std::string_view progress);

}  // namespace accel::detail
