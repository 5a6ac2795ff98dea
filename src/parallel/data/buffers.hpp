#pragma once

#include <vector>

#include "comm/communicator.hpp"

namespace accel::detail {

/// How much each rank's buffers count, when some ranks have less data or none.
struct BufferSources {
  /// A rank that has data.
  int leader = 0;
  double weight = 1;
  bool are_uneven = false;
};

/// Collective. Gives floating-point buffers their mean over the ranks, and the others the leader's
/// values. A value that is equal on all ranks keeps its bits.
void average_buffers(Communicator& ranks, const std::vector<at::Tensor>& buffers,
                     const BufferSources& sources);

}  // namespace accel::detail
