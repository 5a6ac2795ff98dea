// `gather_parts` and `reduce_parts` for GPUs, where each copy is a kernel launch. A list of tensors
// takes one collective, and a few copies per tensor however many ranks there are.
#pragma once

#include "comm/parts.hpp"

namespace accel::detail {

void gather_packed(Communicator& ranks, std::span<const PartedTensor> tensors, c10::Device device);
void reduce_packed(Communicator& ranks, std::span<const PartedTensor> tensors, c10::Device device);

}  // namespace accel::detail
