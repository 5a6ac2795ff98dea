#pragma once

#include "rewrite/rewrite.hpp"

namespace accel::detail {

/// For mixed precision. Operators that refuse a mixture of 16-bit and float32 operands, such as
/// `mv` and `binary_cross_entropy`, convert them to float32 as `add` does.
std::shared_ptr<const Rewrite> make_operand_promotion();

}  // namespace accel::detail
