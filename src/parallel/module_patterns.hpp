#pragma once

#include <map>
#include <string>

#include "config/settings.hpp"

namespace accel::detail {

/// Matches the module names in `tp_plan`, `pp_split_points` and `recompute_modules`. A program may
/// prepare several models, so a name is wrong only if none of them has it.
class ModulePatterns {
 public:
  explicit ModulePatterns(const Settings& settings);

  /// Whether the pattern is the path, or its end from a dot on. A `*` stands for one name.
  bool matches(const std::string& pattern, const std::string& path);
  /// Throws if a pattern has matched nothing yet.
  void require_all_matched() const;

 private:
  /// With what its option can name.
  std::map<std::string, std::string> unmatched_;
};

}  // namespace accel::detail
