#pragma once

#include <map>
#include <string>

namespace accel::detail {

using Environment = std::map<std::string, std::string, std::less<>>;

/// A copy of this process's variables. Nothing else in accel reads them.
Environment read_environment();

}  // namespace accel::detail
