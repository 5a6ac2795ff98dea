#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <vector>

namespace accel::detail {

/// Runs `work` as one operator of the dispatcher that reads `inputs`, of which some may be
/// undefined. So their `StorageGuard`s are open, and an `Interceptor` sees one operation. Autograd
/// and autocast are off inside.
std::vector<at::Tensor> call_opaquely(at::TensorList inputs,
                                      c10::function_ref<std::vector<at::Tensor>()> work);

}  // namespace accel::detail
