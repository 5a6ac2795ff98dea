#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>

#include "comm/communicator.hpp"
#include "torch_internals/overrides.hpp"

namespace accel::detail {

/// A BatchNorm layer of a prepared model.
struct PreparedLayer {
  std::string name;
  bool model_is_training = true;
};

/// The ranks whose batches are normalised as one.
struct BatchGroup {
  std::shared_ptr<Communicator> ranks;
  /// Some forward has mixed the ranks' batches, so each rank's loss has gradients on all of them.
  bool has_mixed = false;
  /// `gather` or `reduce` has been given a tensor that needs a gradient.
  bool may_have_mixed = false;
  /// The part of this rank's batch that is not padding.
  std::function<double()> real_share{};

  /// The layer that holds a call's weight or running mean.
  std::function<std::optional<PreparedLayer>(const BatchNormInputs&)> find_layer{};
  /// Whether LibTorch's own layers in prepared models are synchronised at present.
  std::function<bool()> covers_all_layers{};

  /// Which of the operations of `ranks` was the last forward that they all ran.
  int64_t last_common_forward = -1;
  /// What this rank is adding to a sum. If only some ranks came, the sum and their number.
  at::Tensor own_part{};
  std::optional<std::pair<at::Tensor, int>> partial_sum{};
};

/// Makes this the process's group for as long as it lives. Its functions must be set. From now on,
/// a rank that waits in another collective lets the others run BatchNorm without it.
void activate(const std::shared_ptr<BatchGroup>& group);

/// Collective, and so is its backward. What `batch_norm` in training mode gives on the ranks'
/// batches together, which may differ in size or be empty.
at::Tensor sync_batch_norm(const std::shared_ptr<BatchGroup>& group, const BatchNormInputs& inputs);

/// For a rank whose own loss does not count: passes on the gradients of the other ranks' losses.
void backward_for_other_ranks(const at::Tensor& loss, bool retain_graph);

/// While alive, this thread's `batch_norm` calls count as those of a prepared model, also if their
/// tensors belong to none.
class SyncBatchNormScope {
 public:
  SyncBatchNormScope();
  SyncBatchNormScope(const SyncBatchNormScope&) = delete;
  SyncBatchNormScope& operator=(const SyncBatchNormScope&) = delete;
  ~SyncBatchNormScope();

  static bool is_open();
};

}  // namespace accel::detail
