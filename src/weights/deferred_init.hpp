#pragma once

#include "torch_internals/interception.hpp"

namespace accel::detail {

/// While alive, large tensors that its thread creates get no memory. Each instead keeps the recipe
/// of operations that make it, which is run when its values are first needed.
///
/// A deferred random operation draws one seed, and later runs on a generator of its own. So recipes
/// give the same values in whatever order they are run.
class DeferredInitScope final : public Interceptor {
 public:
  DeferredInitScope();
  ~DeferredInitScope() override;
  void handle(Operation& operation) override;
};

}  // namespace accel::detail
