#pragma once

namespace accel::detail {

/// While alive, this thread's operators take a batch of 0 rows as they would any other:
///  - `x.view({x.size(0), -1})` and its like find the size that a larger batch would give;
///  - a mean, loss, maximum or minimum over nothing is 0, and so is the scalar 0 / 0.
///
/// Where an operator still refuses an empty tensor, the error says why it is empty.
class EmptyBatchMode {
 public:
  EmptyBatchMode();
  EmptyBatchMode(const EmptyBatchMode&) = delete;
  EmptyBatchMode& operator=(const EmptyBatchMode&) = delete;
  ~EmptyBatchMode();
};

}  // namespace accel::detail
