// The safetensors format, and the parts of larger tensors that a sharded checkpoint keeps in it.
#pragma once

#include "formats/tensor_bytes.hpp"

namespace accel::detail {

/// Reads no tensor's data. A name that the metadata gives as another's alias shares its object.
/// Throws `Damage` unless the entries fill the file exactly and fit their shapes.
StoredTensors read_safetensors(const std::shared_ptr<const InputFile>& file);

/// Of tied names only the first has an entry. Throws, before it writes, if the format lacks a type
/// or the header would be too large to read.
void write_safetensors(const NamedBytes& tensors, const Sink& sink);
void require_safetensors_types(const NamedBytes& tensors);

/// Stretches of a dense tensor's memory, one after the other in a vector.
struct TensorPart {
  /// The first is its entry, and the others are tied to it.
  std::vector<std::string> names;
  Shape shape;
  Shape strides;
  std::vector<Range> runs;
  std::shared_ptr<const TensorBytes> values;
};

void write_parts(std::span<const TensorPart> parts, const Sink& sink);
/// The tensors of which these files hold parts. They may have gaps.
StoredTensors read_parts(std::span<const std::shared_ptr<const InputFile>> files);

}  // namespace accel::detail
