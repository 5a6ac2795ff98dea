// What Linux tells about processes.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "base/environment.hpp"

namespace accel::detail {

/// The parent's id, or 0 if the process is gone or has no parent.
pid_t parent_of(pid_t process);

/// The variables with which this process's parent was started, then its parent's, and so on. Those
/// of another user's process are empty.
std::vector<Environment> ancestors_environments();

/// This process's program and arguments.
std::vector<std::string> own_command_line();

/// Whether the process has a handler for the signal, or ignores it.
bool survives_signal(pid_t process, int number);

}  // namespace accel::detail
