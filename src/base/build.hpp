#pragma once

namespace accel::detail {

bool built_with_cuda();

}  // namespace accel::detail
