#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "comm/communicator.hpp"
#include "torch_internals/interception.hpp"

namespace accel::detail {

/// The ranks whose batches are normalised as one.
struct BatchGroup {
  std::shared_ptr<Communicator> ranks;
  /// Some forward has mixed the ranks' batches, so each rank's loss has gradients on all of them.
  bool has_mixed = false;
};

struct BatchNormInputs {
  at::Tensor input;
  /// Each of these may be undefined.
  at::Tensor weight, bias, running_mean, running_var;
  double momentum = 0;
  double eps = 0;
};

/// Collective, and so is its backward. What `batch_norm` in training mode gives on the ranks'
/// batches together, which may differ in size or be empty.
at::Tensor sync_batch_norm(const std::shared_ptr<BatchGroup>& group, const BatchNormInputs& inputs);

/// For a rank whose own loss does not count: passes on the gradients of the other ranks' losses.
void backward_for_other_ranks(const at::Tensor& loss, bool retain_graph);

/// While alive, turns this thread's `batch_norm` calls in training mode into `sync_batch_norm`.
class SyncBatchNormScope final : public Interceptor {
 public:
  explicit SyncBatchNormScope(std::shared_ptr<BatchGroup> group) : group_(std::move(group)) {}
  void handle(Operation& operation) override;

  /// The group of this thread's scope, or null.
  static std::shared_ptr<BatchGroup> current();

 private:
  std::shared_ptr<BatchGroup> group_;
};

}  // namespace accel::detail
