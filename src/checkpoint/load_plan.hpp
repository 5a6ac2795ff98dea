#pragma once

#include "checkpoint/state/progress.hpp"
#include "checkpoint/state/weights.hpp"
#include "checkpoint/training_state.hpp"

namespace accel::detail {

/// What loading a checkpoint would change on this rank.
class LoadPlan {
 public:
  /// Changes nothing and does not communicate. Throws `Damage` if a file is missing or malformed,
  /// and `Error` if the checkpoint does not fit the program. Both arguments must outlive it.
  LoadPlan(const TrainingState& state, const StoredCheckpoint& checkpoint);

  /// Collective.
  void apply(std::string_view call) const;

  [[nodiscard]] int64_t next_number() const { return next_number_; }

 private:
  [[nodiscard]] std::string subject(const std::string& file, std::string_view what) const;
  /// How many of the program's objects of one kind are loaded.
  size_t require_saved(std::string_view kind, size_t saved, size_t prepared,
                       const std::string& first_absent);
  void read_extras();
  void add_weights(std::vector<LiveTensor> tensors, const StoredTensors& stored,
                   const std::string& mismatch);
  void add_models();
  void add_optimizer(size_t index);
  void add_other_optimizer(const std::string& file, torch::optim::Optimizer& optimizer,
                           const Datum& saved);
  void add_objects();
  void add_progress();

  const TrainingState& state_;
  const StoredCheckpoint& checkpoint_;
  /// What only this rank saved.
  Datum own_ = Datum::dict();
  std::vector<StoredTensors> loose_weights_;
  int64_t windows_ = 0;
  int64_t next_number_ = 0;
  std::vector<std::string> warnings_;
  /// These run the program's code, which may still refuse what it is given, so they go first.
  std::vector<Change> early_changes_;
  std::vector<WeightLoad> weights_;
  std::vector<Change> changes_;
};

}  // namespace accel::detail
