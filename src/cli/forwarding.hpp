// Which variables may leave this machine, or appear in a bug report.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/environment.hpp"

namespace accel::detail {

/// Whether the name speaks of a token, key or password, or the value is a URL that may carry one.
bool may_be_secret(std::string_view name, std::string_view value);

/// The variables for ranks on other hosts: accel's own, those that configure the libraries which a
/// rank uses, and those that `ACCEL_FORWARD_ENV` lists. Throws if that lists one which is not set.
std::vector<std::string> forwarded_variables(const Environment& environment);

}  // namespace accel::detail
