#pragma once

#include <string>

namespace accel::detail {

/// A path that the build has written into this program. conda shortens such paths when it installs
/// the program, so the compiler must not rely on the length.
inline std::string built_in_path(const char* literal) {
  const char* const volatile opaque = literal;
  return opaque;
}

}  // namespace accel::detail
