// Python's arithmetic, as exported programs use it on sizes.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <variant>

namespace accel::detail {

using SizeValue = std::variant<bool, int64_t, double>;

double as_real(const SizeValue& number);

/// Whether `calculate` knows the function. Its name has no module: "floordiv" or "sym_max".
bool is_arithmetic(std::string_view function);

/// Throws `Error` for wrong operands, a division by zero, or an integer that overflows.
SizeValue calculate(std::string_view function, std::span<const SizeValue> operands);

}  // namespace accel::detail
