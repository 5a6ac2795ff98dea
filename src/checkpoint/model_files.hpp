// Saving and loading one model's weights.
#pragma once

#include <accel/checkpointing.hpp>

#include "formats/files.hpp"
#include "parallel/parallelism.hpp"
#include "state/job.hpp"

namespace accel::detail {

/// Collective.
void save_model_files(const Parallelism& parallel, const ModelTensors& model, const Path& folder,
                      const SaveModelOptions& options, bool on_each_node);

/// Collective, unless `store` is null, as for a model that is not prepared.
IncompatibleKeys load_model_files(const WeightStore* store, const ModelTensors& model,
                                  const Path& path, const LoadModelOptions& options);

}  // namespace accel::detail
