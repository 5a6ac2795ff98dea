// Saving and loading one model's weights.
#pragma once

#include <accel/checkpointing.hpp>

#include "formats/files.hpp"
#include "parallel/data/data_parallel.hpp"
#include "state/job.hpp"

namespace accel::detail {

/// Collective.
void save_model_files(const Job& job, DataParallel& engine, const ModelTensors& model,
                      const Path& folder, const SaveModelOptions& options, bool on_each_node);

/// Collective, unless `engine` is null.
IncompatibleKeys load_model_files(DataParallel* engine, const ModelTensors& model, const Path& path,
                                  const LoadModelOptions& options);

}  // namespace accel::detail
