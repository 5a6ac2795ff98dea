// A model's parameters and buffers, to and from files.
#pragma once

#include <accel/checkpointing.hpp>

#include "checkpoint/snapshot.hpp"
#include "checkpoint/storage/stored_checkpoint.hpp"
#include "parallel/data/data_parallel.hpp"

namespace accel::detail {

/// One of the program's tensors, under all its names.
struct LiveTensor {
  std::vector<std::string> names;
  at::Tensor tensor;
  /// Null unless the engine keeps its exact values elsewhere.
  Parameter* parameter = nullptr;
  bool is_buffer = false;
  /// Null unless it is a weight of a model that is divided.
  std::shared_ptr<const Placement> placement{};

  /// Null unless it is sharded.
  [[nodiscard]] const ShardLayout* layout() const;
  [[nodiscard]] bool is_here() const { return !placement || placement->is_here(); }
  /// Of the whole.
  [[nodiscard]] Shape sizes() const { return placement ? placement->sizes : tensor.sizes().vec(); }
  /// Its values in full precision: the shard, the master, the tensor itself, or none.
  [[nodiscard]] at::Tensor exact() const;
  /// What this rank holds of it, and the strides by which that is counted.
  [[nodiscard]] std::vector<Range> runs() const;
  [[nodiscard]] Shape order() const;

  /// Throws unless this host has those runs of `stored`.
  void require_in(const StoredCheckpoint& checkpoint, const StoredTensor& stored) const;
  /// Reads them into a dense tensor that is laid out as `exact()`.
  void read(const at::Tensor& target, const StoredTensor& stored) const;
};

/// `engine` may be null for a model that is not prepared.
std::vector<LiveTensor> live_tensors(const ModelTensors& model, DataParallel* engine);
/// A sparse tensor becomes several entries, as `split_sparse` names them.
NamedBytes hold_tensors(std::span<const LiveTensor> tensors, Snapshot& snapshot);

/// Gives the model's names to stored tensors that have none of them, where only one reading is
/// possible: a list such as `parameters()`, or names that all have a wrapper's prefix such as
/// "module.". Otherwise it returns them as they are.
StoredTensors with_model_names(const StoredTensors& stored, const ModelTensors& model);

/// Collects the ways in which stored tensors do not fit the program's.
struct Differences {
  /// Returns whether it fits.
  bool compare(const std::string& name, const StoredTensor& stored, const LiveTensor& live);
  /// Throws unless there are none. `subject` reads like "x.bin does not match the model".
  void require_none(std::string_view subject, std::string_view remedy = {}) const;

  IncompatibleKeys keys;
  std::vector<std::string> misshapen;
};

/// Checks all when it is made, and changes nothing until it is applied.
class WeightLoad {
 public:
  WeightLoad(std::vector<LiveTensor> tensors, const StoredTensors& entries,
             Differences& differences);

  /// Throws unless this host has all that this rank needs.
  void require_present(const StoredCheckpoint& checkpoint) const;
  /// Writes to this rank's memory only. No other rank may be reading its shards.
  void apply() const;
  /// Collective, after all ranks have applied.
  void publish(DataParallel& engine) const;

 private:
  std::vector<std::pair<LiveTensor, std::shared_ptr<const StoredTensor>>> pairs_;
};

}  // namespace accel::detail
