#pragma once

#include <string>
#include <string_view>

namespace accel::detail {

/// Takes what mpirun adds to a rank's own report of its end out of the job's standard error.
class NoiseFilter {
 public:
  /// Returns what can be shown. It holds back what may be the start of such a message, until more
  /// text comes, or an empty text says that none will soon.
  std::string pass(std::string_view text);

 private:
  std::string held_;
};

}  // namespace accel::detail
