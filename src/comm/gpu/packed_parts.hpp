// `gather_parts` and `reduce_parts` for GPUs, where each copy is a kernel launch. A list of tensors
// takes one collective, and a few copies per tensor however many ranks there are.
#pragma once

#include "comm/parts.hpp"

namespace accel::detail {

/// Gives `ranks` a workspace for lists of up to `bytes`, so that they travel in one message and
/// allocate nothing. All ranks must reserve the same. A workspace never shrinks.
void reserve_packing(Communicator& ranks, int64_t bytes, c10::Device device);

/// If these must allocate and cannot, they end the process: a rank that skipped a collective would
/// pair its next one with the wrong one of the other ranks.
void gather_packed(Communicator& ranks, std::span<const PartedTensor> tensors, c10::Device device);
void reduce_packed(Communicator& ranks, std::span<const PartedTensor> tensors, c10::Device device);

}  // namespace accel::detail
