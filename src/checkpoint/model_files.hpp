// Saving and loading one model's weights.
#pragma once

#include <accel/checkpointing.hpp>

#include "checkpoint/commit.hpp"
#include "checkpoint/snapshot.hpp"
#include "formats/files.hpp"
#include "parallel/parallelism.hpp"
#include "state/job.hpp"

namespace accel::detail {

/// Files of whole tensors, which one rank writes.
struct Export {
  std::string_view call;
  Path folder;
  bool on_each_node = false;
  /// It does not communicate.
  std::function<std::vector<FileRecipe>(Snapshot&)> plan;
  decltype(Commit::complete) complete;
};

/// Collective.
void export_files(const Parallelism& parallel, const Export& what);

/// Collective.
void save_model_files(const Parallelism& parallel, const ModelTensors& model, const Path& folder,
                      const SaveModelOptions& options, const Settings& settings);

/// Collective, unless `store` is null, as for a model that is not prepared.
IncompatibleKeys load_model_files(const WeightStore* store, const ModelTensors& model,
                                  const Path& path, const LoadModelOptions& options);

}  // namespace accel::detail
