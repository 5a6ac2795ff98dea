// Conversions between LibTorch's tensors, `IValue`s and archives, and the `Datum`s in files.
#pragma once

#include <accel/checkpointing.hpp>

#include <torch/serialize/archive.h>

#include "checkpoint/snapshot.hpp"
#include "formats/datum.hpp"

namespace accel::detail {

/// Fills the 1-D `target` with a range of the memory that `stored` would have with strides `order`.
void read_into(const at::Tensor& target, const StoredTensor& stored, Range elements,
               const Shape& order);
/// Reads a whole tensor into new, contiguous memory on the CPU.
at::Tensor read_tensor(const StoredTensor& stored);

/// These three throw for a type that a `StateDict` may not hold. `snapshot` holds the tensors.
Datum to_datum(const StateDict& state, Snapshot& snapshot);
Datum to_datum(torch::serialize::OutputArchive& archive, Snapshot& snapshot);
Datum value_to_datum(const c10::IValue& value, Snapshot& snapshot, int depth = 0);

/// These three take a dict with string keys, read all its tensors, and throw `Malformed`.
StateDict to_state_dict(const Datum& datum);
c10::IValue datum_to_entries(const Datum& datum);
std::shared_ptr<torch::serialize::InputArchive> to_archive(const Datum& datum,
                                                           c10::Device device = c10::kCPU);

}  // namespace accel::detail
