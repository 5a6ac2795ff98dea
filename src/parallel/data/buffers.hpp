#pragma once

#include <vector>

#include "comm/communicator.hpp"

namespace accel::detail {

/// How to average buffers when some ranks have less data or none.
struct BufferSources {
  /// A rank that has data.
  int leader = 0;
  double weight = 1;
  bool are_uneven = false;
  /// The ranks have just found that `fingerprint_buffers` gives the same on all.
  bool have_same_fingerprint = false;
};

/// Covers the buffers' sizes, and their values if all are in host memory.
int64_t fingerprint_buffers(const std::vector<at::Tensor>& buffers);

/// Collective. Averages floating-point buffers over the ranks, and copies the other buffers from
/// `sources.leader`. A value that is equal on all ranks keeps its bits.
void average_buffers(Communicator& ranks, const std::vector<at::Tensor>& buffers,
                     const BufferSources& sources);

}  // namespace accel::detail
