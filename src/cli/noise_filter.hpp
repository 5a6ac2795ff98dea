#pragma once

#include <string>
#include <string_view>

namespace accel::detail {

/// Removes mpirun's messages about failed ranks and forwarded signals from the job's standard
/// error.
class NoiseFilter {
 public:
  /// Returns what can be shown. It holds back what may be the start of such a message, until more
  /// text comes, or an empty text says that none will soon.
  std::string pass(std::string_view text);

 private:
  std::string held_;
};

}  // namespace accel::detail
