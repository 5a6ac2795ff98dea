// The frozen weights that a checkpoint leaves out. It has only their checksums.
#pragma once

#include "checkpoint/state/weights.hpp"
#include "checkpoint/training_state.hpp"

namespace accel::detail {

/// By a weight's first name. They depend on neither the mesh nor the memory order.
using FrozenChecksums = std::map<std::string, int64_t>;

/// Collective. One entry for each model. `option` is `save_frozen_weights`.
std::vector<FrozenChecksums> choose_left_out(const TrainingState& state,
                                             std::optional<bool> option);

/// Removes the tensors that are left out.
std::vector<StateTensor> without(std::vector<StateTensor> tensors, const FrozenChecksums& left_out);

/// Collective. Throws unless the model has these weights, with the same values. Its other frozen
/// weights will come from the checkpoint, so later ones must hold them too.
void require_same_base(const ModelTensors& model, const WeightStore& store,
                       const FrozenChecksums& left_out, const Path& checkpoint);

}  // namespace accel::detail
