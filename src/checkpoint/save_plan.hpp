// Which files a checkpoint has, and which rank writes each.
#pragma once

#include "checkpoint/commit.hpp"
#include "checkpoint/frozen_weights.hpp"
#include "checkpoint/snapshot.hpp"
#include "checkpoint/training_state.hpp"

namespace accel::detail {

struct SaveLayout {
  bool is_sharded = false;
  Serialization serialization = Serialization::Safetensors;
  /// The least number for a later numbered checkpoint.
  int64_t next_number = 0;
  /// For each model.
  std::vector<FrozenChecksums> left_out{};

  [[nodiscard]] bool leaves_weights_out() const {
    return !std::ranges::all_of(left_out, [](const auto& weights) { return weights.empty(); });
  }
};

/// Collective. The files that this rank writes or helps to gather. Their tensors are `snapshot`'s.
std::vector<PlannedFile> plan_save(const TrainingState& state, const Destination& destination,
                                   const SaveLayout& layout, Snapshot& snapshot);

/// About how much of the weights and the optimizers' state this rank will hand over, on a shared
/// disk.
int64_t estimate_own_bytes(const TrainingState& state, bool is_sharded);

/// Adds a file of whole tensors, if this rank writes it or sends tensors to a rank that does.
void add_gathered(std::vector<PlannedFile>& files, FileRecipe recipe,
                  const Destination& destination, const Mesh& mesh);

}  // namespace accel::detail
