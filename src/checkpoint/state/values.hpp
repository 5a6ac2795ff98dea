// Between LibTorch's values and the plain data in files.
#pragma once

#include <accel/checkpointing.hpp>

#include <torch/serialize/archive.h>

#include "checkpoint/snapshot.hpp"
#include "formats/datum.hpp"

namespace accel::detail {

/// Fills the vector `target` with some elements, counted as in a dense tensor of the strides
/// `order`.
void read_into(const at::Tensor& target, const StoredTensor& stored, Range elements,
               const Shape& order);
/// In new memory on the CPU.
at::Tensor read_tensor(const StoredTensor& stored);

/// These throw if there is something other than what a `StateDict` may hold.
Datum to_datum(const StateDict& state, Snapshot& snapshot);
Datum to_datum(torch::serialize::OutputArchive& archive, Snapshot& snapshot);
Datum value_to_datum(const c10::IValue& value, Snapshot& snapshot);

/// These read all tensors, and throw `Malformed`.
StateDict to_state_dict(const Datum& datum);
/// A dict whose keys are strings.
c10::IValue datum_to_entries(const Datum& datum);
std::shared_ptr<torch::serialize::InputArchive> to_archive(const Datum& datum,
                                                           c10::Device device = c10::kCPU);

}  // namespace accel::detail
