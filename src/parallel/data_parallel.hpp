#pragma once

#include <accel/detail/model_tensors.hpp>

#include <memory>
#include <span>
#include <vector>

#include "comm/communicator.hpp"
#include "parallel/gradient_reducer.hpp"
#include "parallel/replica.hpp"

namespace accel::detail {

/// The data-parallel engine: the tensors that every rank holds, and what happens to their
/// gradients. A replica is registered for as long as someone holds it.
class DataParallel {
 public:
  /// Collective.
  DataParallel(std::shared_ptr<Communicator> ranks, c10::Device device,
               GradientReducer::Settings settings);

  /// Collective. Checks that all ranks hold the same tensors, and gives those that are not
  /// registered yet rank 0's values. `call` names the operation in errors.
  std::shared_ptr<Replica> replicate(std::string_view call, const NamedTensors& parameters,
                                     std::function<NamedTensors()> buffers);
  /// Keeps the weights that allow it in `dtype` from now on, with float32 masters.
  void lower_weights(const ModelTensors& model, at::ScalarType dtype);

  [[nodiscard]] std::vector<Parameter*> parameters();
  /// The registered ones among these weights, each once.
  [[nodiscard]] std::vector<Parameter*> parameters_of(std::span<const at::Tensor> weights);

  /// Collective. Runs `backward`, then averages all gradients across `gradient_ranks()`.
  void reduce_gradients(const std::function<void()>& backward, double loss_scale);
  /// Collective. Drops every gradient, and whatever a failed step left under way.
  void drop_gradients();

  /// While this is set each rank keeps its own gradients, so the replicas drift apart.
  void set_local(bool local) { is_local_ = local; }
  [[nodiscard]] bool is_local() const { return is_local_; }
  /// Collective. Brings the trainable ones among these back together.
  void average_weights(const std::vector<Parameter*>& parameters);
  /// Collective.
  void broadcast_buffers();

  /// Whether backward or the program has made a gradient since the last reduction.
  [[nodiscard]] bool has_local_gradients();
  /// Makes the next reduction take every gradient, since the program may have written to them.
  void distrust_gradients();

  /// Takes all gradients away until `restore_gradients` adds them back, so that `scale_gradients`
  /// affects only those made in between.
  void set_gradients_aside();
  void scale_gradients(double factor);
  void restore_gradients();
  void drop_set_aside(std::span<const at::Tensor> weights);
  /// The name of a weight whose accumulated gradient has been cleared behind accel's back, if any.
  [[nodiscard]] std::optional<std::string> find_cleared_gradient();

  [[nodiscard]] Communicator& ranks() const { return *ranks_; }
  /// Those whose gradients are averaged at present.
  [[nodiscard]] Communicator& gradient_ranks() const { return is_local_ ? *alone_ : *ranks_; }
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] GradientReducer& reducer() const { return *reducer_; }

 private:
  Replicas replicas();

  std::shared_ptr<Communicator> ranks_;
  std::shared_ptr<Communicator> alone_ = make_single_communicator();
  bool is_local_ = false;
  c10::Device device_;
  std::shared_ptr<GradientReducer> reducer_;
  std::vector<std::weak_ptr<Replica>> replicas_;
};

}  // namespace accel::detail
