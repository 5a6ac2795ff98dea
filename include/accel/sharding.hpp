#pragma once

#include <accel/scope.hpp>

namespace accel {

/// While the scope lasts, large tensors that this thread creates get no memory, so a model of any
/// size can be constructed. Its initialisers are recorded, and `prepare` runs them one weight at a
/// time. Any operation that needs a tensor's values sooner allocates that tensor.
///
/// Random values follow from the seed alone, whatever the ranks and the strategy, but differ from
/// those of a plain construction. No `Accelerator` is needed.
Scope init_empty_weights();

/// A second base class for an optimizer of your own. It promises that each element's update depends
/// only on that element's value, gradient and state. Under sharding, `step()` then finds this
/// rank's shard of each weight, as a vector, in the weight's place, so the state that it makes is
/// sharded too. Any other optimizer gets whole weights and gradients for its step, and keeps whole
/// state.
class ElementWiseOptimizer {
 protected:
  ElementWiseOptimizer() = default;
  ~ElementWiseOptimizer() = default;
};

struct SummonOptions {
  /// Makes sharded gradients whole too.
  bool with_grads = false;
};

}  // namespace accel
