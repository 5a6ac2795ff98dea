// How rank 0 gets the launcher's standard input past mpirun, which would read all of it whether or
// not the program does, and so take the rest of a shell loop's input.
#pragma once

#include "cli/parent.hpp"
#include "cli/placement.hpp"

namespace accel::detail {

/// Names the local socket on which the launcher hands out the descriptor.
inline constexpr const char* input_variable = "ACCEL_INPUT";

/// Offers the launcher's standard input to rank 0.
class JobInput {
 public:
  /// Sets the command's standard input.
  JobInput(Command& command, const Placement& placement);

  /// Makes `parent` answer rank 0's `fetch_input`.
  void serve_in(Parent& parent);
  /// A job of several ranks has its own session, so lines that are typed go through a pipe. To be
  /// called several times a second.
  void relay_terminal();

 private:
  File given_;
  File typed_;
  File listener_;
};

/// Gets the launcher's standard input for rank 0. The result is not open if the rank should keep
/// the input that it has.
File fetch_input(const Environment& environment);

}  // namespace accel::detail
