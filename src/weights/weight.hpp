#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "parallel/data/plain_backward.hpp"
#include "torch_internals/gradient_hook.hpp"
#include "training/window_gradient.hpp"
#include "weights/precision.hpp"

namespace accel::detail {

struct Bucket;
struct Division;
class ShardedWeight;

/// One of the program's weights, and its gradient's way through a reduction.
struct Parameter {
  std::string name;
  at::Tensor original;
  /// The tensor whose gradient is averaged: the original, or this rank's shard of it.
  at::Tensor weight;
  /// For checks. It runs before `hook` can send the gradient away.
  std::unique_ptr<GradientHook> inspector;
  std::unique_ptr<GradientHook> hook;
  /// At most one of these is set.
  std::unique_ptr<LowPrecisionForm> low_precision;
  std::shared_ptr<ShardedWeight> sharded;
  /// The program has the original whole for now, whatever those two say.
  bool is_summoned = false;

  /// Its place in a bucket, from the first reduction on.
  Bucket* bucket = nullptr;
  at::Tensor memory;
  /// `memory` in the weight's shape. After a reduction this tensor is `weight.grad()`.
  at::Tensor slot;

  /// It is a sparse embedding's, or some rank's gradient has been sparse. It then gets a bucket
  /// only once a gradient is dense, and shares that with no other weight.
  bool may_be_sparse = false;
  /// The result of its last reduction, if that was sparse.
  at::Tensor sparse_mean;

  /// Backward has added to the gradient since it was last sent.
  bool touched = false;
  /// Some rank's backward reached it in the last reduction, so an overlapped one waits for it.
  bool expected = false;
  /// What `slot` holds in the reduction under way includes a gradient of this rank's.
  bool sent = false;
  WindowGradient window{*this};
  PlainBackward plain_backward;
  /// Under loss scaling: the last reduction left an infinity or NaN in it on some rank.
  bool overflowed = false;
  /// Under `debug`: when the inspector first saw one, on a clock for all weights; or else 0.
  int64_t spoiled_at = 0;

  [[nodiscard]] at::ScalarType gradient_dtype() const { return weight.scalar_type(); }
  /// Whether the gradient is something other than the result of the last reduction.
  [[nodiscard]] bool has_local_gradient() const;
  [[nodiscard]] bool has_sparse_gradient() const;
  void drop_gradient();
  /// Makes `slot` the gradient, if there is one and it is not sparse.
  void move_gradient_to_slot();
  /// Makes `slot` hold this rank's contribution: the gradient, even a sparse one, or zeros.
  void fill_slot();
  /// After an overlapped reduction: adds what backward produced too late for it.
  void take_back_slot();

 private:
  void make_slot_writable();
  void copy_gradient_to_slot();
};

/// Gradients that are reduced in one call.
struct Bucket {
  int64_t index = 0;
  at::Tensor memory;
  std::vector<Parameter*> members;
  /// It took part in the last reduction and the one before, so an overlapped one starts it unasked.
  bool regular = false;
  bool reduced_last_time = true;
  /// Expected members that backward has not reached yet.
  int64_t waiting_for = 0;
  bool in_flight = false;
};

/// The tensors of one model, or those that an optimizer has outside any model.
struct Replica {
  /// `inspect`, then `on_gradient`, is called each time that backward has added to the gradient.
  using Listener = std::function<void(Parameter&)>;
  void add(std::string name, const at::Tensor& weight, Listener inspect, Listener on_gradient);
  /// With those in `shards`.
  [[nodiscard]] std::vector<Parameter*> all_parameters() const;

  bool is_optimizers = false;
  std::vector<std::unique_ptr<Parameter>> parameters;
  std::vector<std::unique_ptr<Bucket>> buckets;
  /// Empty for an optimizer's.
  ModelTensors model;
  /// The weights that the model has gained since it was prepared.
  std::vector<std::shared_ptr<Replica>> additions;
  /// The sharded parameters, of which the ranks along the replicate axis hold the same part.
  std::shared_ptr<Replica> shards;
  /// Null unless the model is divided along the pipeline or tensor axis. Weights on other stages
  /// are only there.
  std::shared_ptr<Division> division;
  /// Replicas that were first to register parameters of this one.
  std::vector<std::shared_ptr<Replica>> owners;
};

}  // namespace accel::detail
