#pragma once

#include <vector>

#include "comm/communicator.hpp"

namespace accel::detail {

/// Whose buffers count, when some ranks have run out of data.
struct BufferSources {
  /// A rank that has data.
  int leader = 0;
  bool has_data = true;
  bool are_uneven = false;
};

/// Collective. Gives floating-point buffers their mean over the ranks, and the others the leader's
/// values. A value that is equal on all ranks keeps its bits.
void average_buffers(Communicator& ranks, const std::vector<at::Tensor>& buffers,
                     const BufferSources& sources);

}  // namespace accel::detail
