// For printing a drawn program.
#pragma once

#include <string>
#include <vector>

namespace accel::tests::drawn {

/// The names are in the order of the enum's values.
template <typename Enum>
std::string word_for(Enum value, std::initializer_list<const char*> names) {
  return std::vector(names).at(static_cast<size_t>(value));
}

inline std::string words_if(bool holds, const char* words) { return holds ? words : ""; }

}  // namespace accel::tests::drawn
