// The safetensors format, for whole tensors and for the shards in a sharded checkpoint.
#pragma once

#include "formats/tensor_bytes.hpp"

namespace accel::detail {

/// Reads the header only. Names that the metadata ties together share one `StoredTensor`. Throws
/// `Damage` unless the entries fill the file exactly and fit their shapes.
StoredTensors read_safetensors(const std::shared_ptr<const InputFile>& file);

/// Stores a tied tensor once, under its first name. Throws, before it writes, if the format lacks a
/// dtype or the header would be too large to read.
void write_safetensors(const NamedBytes& tensors, const Sink& sink);
void require_safetensors_types(const NamedBytes& tensors);

/// One rank's shard of a dense tensor. `values` concatenates the `runs` of the tensor's memory.
struct TensorPart {
  /// The first name gets the entry in the file, and the others are tied to it.
  std::vector<std::string> names;
  Shape shape;
  Shape strides;
  std::vector<Range> runs;
  std::shared_ptr<const TensorBytes> values;
};

void write_parts(std::span<const TensorPart> parts, const Sink& sink);
/// Assembles whole tensors from the shards in these files. Missing shards leave gaps.
StoredTensors read_parts(std::span<const std::shared_ptr<const InputFile>> files);

}  // namespace accel::detail
