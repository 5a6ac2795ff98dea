// A model's parameters and buffers, to and from files.
#pragma once

#include <accel/checkpointing.hpp>

#include "checkpoint/snapshot.hpp"
#include "checkpoint/storage/stored_checkpoint.hpp"
#include "weights/weight_store.hpp"

namespace accel::detail {

/// One entry of a model's state dict, under all its names.
struct StateTensor {
  /// `owner` is null for a model that is not prepared.
  StateTensor(std::string name, const at::Tensor& own, const WeightStore* owner);

  std::vector<std::string> names;
  at::Tensor tensor;
  Layout layout;
  const WeightStore* store;
  bool is_buffer = false;

  /// This rank's elements, in full precision.
  [[nodiscard]] at::Tensor local() const {
    return store != nullptr ? store->local_values(tensor) : tensor.detach();
  }
  /// Throws unless this host's disk has this rank's elements of `stored`.
  void require_in(const StoredCheckpoint& checkpoint, const StoredTensor& stored) const;
  /// Reads those elements into a tensor of `local()`'s shape, which must be dense.
  void read(const at::Tensor& target, const StoredTensor& stored) const;
};

std::vector<StateTensor> state_tensors(const ModelTensors& model, const WeightStore* store);

/// A sparse tensor becomes several entries, as `split_sparse` names them.
NamedBytes hold_tensors(std::span<const StateTensor> tensors, Snapshot& snapshot);

/// Gives the model's names to stored tensors that have none of them, where only one reading is
/// possible: a list such as `parameters()`, or names that all have a wrapper's prefix such as
/// "module.". Otherwise it returns them as they are.
StoredTensors with_model_names(const StoredTensors& stored, const ModelTensors& model);

/// Collects the ways in which stored tensors do not fit the program's.
struct Differences {
  /// Returns whether the stored tensor fits, and notes it if not.
  bool compare(const std::string& name, const StoredTensor& stored, const StateTensor& live);
  /// Throws unless there are none. `subject` reads like "x.bin does not match the model".
  void require_none(std::string_view subject, std::string_view remedy = {}) const;

  IncompatibleKeys keys;
  std::vector<std::string> misshapen;
};

/// The loading of some tensors. The constructor checks them all, and nothing changes until `apply`.
class WeightLoad {
 public:
  WeightLoad(std::vector<StateTensor> tensors, const StoredTensors& entries,
             Differences& differences);

  /// Throws unless this host has all that this rank needs.
  void require_present(const StoredCheckpoint& checkpoint) const;
  /// Writes to this rank's memory only. No other rank may be reading its shards.
  void apply() const;
  /// Collective, after every rank has called `apply`.
  void publish(const WeightStore& store) const;

 private:
  std::vector<std::pair<StateTensor, std::shared_ptr<const StoredTensor>>> pairs_;
};

}  // namespace accel::detail
