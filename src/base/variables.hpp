// Reading environment variables, and keeping a rank's own from the programs that it starts.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/environment.hpp"

namespace accel::detail {

/// Empty if the variable is not set.
std::string variable_or_empty(const Environment& environment, std::string_view name);

/// Nothing if the variable is not set, or is not a whole number.
std::optional<int64_t> integer_variable(const Environment& environment, std::string_view name);

/// Reads entries of the form NAME=VALUE.
Environment parse_environment(const std::vector<std::string>& entries);

/// Declares that each group of variables describes this process alone. In its descendants
/// `read_environment` leaves a group out, unless one of the group's values has changed on the way.
void claim_variables(const std::vector<std::vector<std::string>>& groups);

}  // namespace accel::detail
