#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>

#include "comm/communicator.hpp"
#include "rewrite/rewrite.hpp"

namespace accel::detail {

struct BatchNormInputs {
  at::Tensor input;
  /// Each of these may be undefined.
  at::Tensor weight, bias, running_mean, running_var;
  double momentum = 0;
  double eps = 0;
};

/// A BatchNorm layer of a prepared model.
struct PreparedLayer {
  std::string name;
  bool model_is_training = true;
};

/// The ranks whose batches BatchNorm normalises as one.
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

  /// The value of `ranks->operations()` after the last BatchNorm forward that all ranks ran.
  int64_t last_common_forward = -1;
  /// This rank's term of the all-reduce under way.
  at::Tensor own_part{};
  /// If only some ranks came to that all-reduce: their sum and their number.
  std::optional<std::pair<at::Tensor, int>> partial_sum{};
};

/// From now on, a rank that waits in another collective lets the others run BatchNorm without it.
void allow_partial_batch_norm(const std::shared_ptr<BatchGroup>& group);

/// Makes LibTorch's `batch_norm` use the group's statistics in training mode. Outside a prepared
/// model's call, it applies only to the layers that the group's `find_layer` knows.
std::shared_ptr<const Rewrite> make_batch_norm_rewrite(const std::shared_ptr<BatchGroup>& group,
                                                       bool is_inside_model);

/// Collective, and so is its backward. What `batch_norm` in training mode gives on the ranks'
/// batches together, which may differ in size or be empty.
at::Tensor sync_batch_norm(const std::shared_ptr<BatchGroup>& group, const BatchNormInputs& inputs);

/// For a rank whose own loss does not count: passes on the gradients of the other ranks' losses.
void backward_for_other_ranks(const at::Tensor& loss, bool retain_graph);

}  // namespace accel::detail
