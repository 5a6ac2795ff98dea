// The host's side of copies to and from a simulated GPU.
#pragma once

#include <ATen/core/Tensor.h>

namespace accel::tests {

/// The bytes that have been copied between the host and the GPU.
struct CopiedBytes {
  /// Without blocking, out of or into pinned memory, and without a change of dtype.
  int64_t direct = 0;
  int64_t others = 0;
};
CopiedBytes copied_bytes();

// For the parts of the simulation.

void note_pinned(const void* pages, size_t bytes);
void note_unpinned(const void* pages);

/// Copies `source` to `target`, which are CPU tensors over the two memories. As on CUDA, a direct
/// copy to the host does not arrive before the host waits, so a missing wait gives a wrong value.
void copy_between_memories(const at::Tensor& target, const at::Tensor& source, bool is_to_host,
                           bool non_blocking);
void finish_copies_to_host();

}  // namespace accel::tests
