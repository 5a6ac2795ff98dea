// The exceptions that accel throws.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace accel {

/// The base of every exception that accel throws. The message names the operation, the rank, the
/// offending value and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The ranks made different collective calls, or one call with different shapes or options. All
/// ranks throw it together and no data has moved, so the job can catch it and go on.
class Mismatch : public Error {
 public:
  Mismatch(const std::string& message, std::vector<std::string> calls)
      : Error(message), calls_(std::make_shared<std::vector<std::string>>(std::move(calls))) {}

  /// A description of each participating rank's call, in rank order.
  [[nodiscard]] const std::vector<std::string>& calls() const { return *calls_; }

 private:
  std::shared_ptr<const std::vector<std::string>> calls_;  // Copying an exception must not throw.
};

/// A checkpoint or a file of weights is incomplete or corrupt. An older one may still load.
class Damage : public Error {
 public:
  explicit Damage(std::string_view message);
};

/// Another rank has died, has left the job, or did not arrive within the time-out. The job can make
/// no further collective call, so end the program and restart it from a checkpoint.
class RankLost : public Error {
 public:
  using Error::Error;
};

}  // namespace accel
