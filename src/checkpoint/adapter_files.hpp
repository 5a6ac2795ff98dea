// An adapter's folder, as PEFT writes it.
#pragma once

#include "formats/files.hpp"
#include "parallel/parallelism.hpp"

namespace accel::detail {

/// Collective.
void save_adapter_files(const Parallelism& parallel, const ModelTensors& model, const Path& folder,
                        bool on_each_node);

/// For a model that is not prepared.
void load_adapter_files(const ModelTensors& model, const Path& folder);

}  // namespace accel::detail
