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

/// A CPU tensor with the values that `make` returns, in new memory of that shape. If it is large
/// and dense, `make` runs only when they are first needed, as under `DeferredInitScope`.
at::Tensor make_on_demand(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                          std::function<at::Tensor()> make);

}  // namespace accel::detail
