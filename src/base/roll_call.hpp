// The roll call tells the launcher how far each rank has got, through a pipe to `accel run-rank`.
// Ranks that have not connected yet cannot notice by themselves that one of them has ended.
#pragma once

#include "base/process.hpp"

namespace accel::detail {

inline constexpr const char* roll_call_variable = "ACCEL_ROLL_CALL";
/// Each answer is one letter.
inline constexpr std::string_view is_connecting = "c";
inline constexpr std::string_view has_connected = "d";
/// The program has lent accel an MPI communicator of its own.
inline constexpr std::string_view has_borrowed = "b";
/// `can_stop` is sent at the first `should_stop()`, and `cannot_stop` when that Accelerator ends.
inline constexpr std::string_view can_stop = "s";
inline constexpr std::string_view cannot_stop = "t";

/// The value of `roll_call_variable` for this pipe. It works even if a script closes descriptors.
std::string roll_call_address(const Pipe& pipe);

/// Sends one answer. Does nothing unless `accel launch` started this rank.
void answer_roll_call(const Environment& environment, std::string_view progress);

}  // namespace accel::detail
