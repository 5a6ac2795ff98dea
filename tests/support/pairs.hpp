// Covering a parameterised suite's tests and parameters in part.
#pragma once

#include <accel/testing.hpp>

#include <string_view>

namespace accel::tests {

/// Whether this is the suite's first test, or its parameter's turn. Each test takes every
/// `stride`th parameter, beginning one further on than the test before it.
inline bool is_parameters_turn(int stride) {
  const auto& unit = *::testing::UnitTest::GetInstance();
  int test = -1;
  int parameter = 0;
  std::string_view last;
  for (int index = 0;; ++index, ++parameter) {
    const auto* info = unit.current_test_suite()->GetTestInfo(index);
    const std::string_view name = info->name();
    if (const auto own = name.substr(0, name.find('/')); std::exchange(last, own) != own) {
      ++test;
      parameter = 0;
    }
    if (info == unit.current_test_info()) return test == 0 || (test + parameter) % stride == 0;
  }
}

}  // namespace accel::tests
