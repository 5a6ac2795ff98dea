#pragma once

#include "config/reading/flags.hpp"

namespace accel::detail {

struct Resolved {
  Config config;
  /// A line for each value that is ignored.
  std::vector<std::string> notices;
  /// A line for each value that keeps a job from being launched.
  std::vector<std::string> refusals;
};

/// Combines flags, files and variables, and translates other tools' keys into accel's. Throws for
/// what is not valid, but not for what accel merely cannot do.
Resolved resolve(const Arguments& arguments, const Environment& environment);

}  // namespace accel::detail
