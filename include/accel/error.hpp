#pragma once

#include <stdexcept>

namespace accel {

/// The base of every exception that accel throws. The message names the operation, the rank, the
/// offending value and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace accel
