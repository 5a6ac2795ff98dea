#pragma once

#include "torch_internals/interception.hpp"

namespace accel::detail {

/// Implements `init_empty_weights()`: while alive, large tensors that its thread creates get no
/// memory. Each instead records the operations that make it, which run when its values are first
/// needed.
///
/// A deferred random operation draws one seed now, and is seeded with that when it runs. So the
/// values do not depend on the order in which tensors are materialised.
class DeferredInitScope final : public Interceptor {
 public:
  DeferredInitScope();
  ~DeferredInitScope() override;
  void handle(Operation& operation) override;
};

}  // namespace accel::detail
