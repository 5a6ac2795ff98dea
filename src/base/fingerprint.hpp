#pragma once

#include <cstdint>
#include <string_view>

namespace accel::detail {

/// FNV-1a. `std::hash` may differ between the builds that ranks run.
constexpr int64_t text_fingerprint(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char letter : text) hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001b3;
  return static_cast<int64_t>(hash);
}

}  // namespace accel::detail
