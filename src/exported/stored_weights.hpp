#pragma once

#include <ATen/core/Tensor.h>

#include "formats/pt2/program.hpp"

namespace accel::detail {

using TensorsByName = std::map<std::string, at::Tensor>;

/// Makes a program's weights or constants. Tied ones are one tensor. A large one has no memory
/// until it is used, and is then read from the file.
TensorsByName make_tensors(const std::shared_ptr<const Pt2Archive>& archive,
                           const std::map<std::string, ArchivedTensor>& stored);

}  // namespace accel::detail
