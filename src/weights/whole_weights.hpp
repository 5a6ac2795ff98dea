// Showing the program whole, exact weights, however they are kept.
#pragma once

#include <accel/detail/model_tensors.hpp>

#include <torch/ordered_dict.h>

#include <functional>

#include "parallel/data/data_parallel.hpp"

namespace accel::detail {

/// Collective if the model is sharded. Copies on the CPU, in which tied weights stay tied.
torch::OrderedDict<std::string, at::Tensor> copy_state(DataParallel& engine,
                                                       const ModelTensors& model);

/// Collective. See `Accelerator::summon_full_params`.
void with_whole_weights(DataParallel& engine, const ModelTensors& model,
                        const std::function<void()>& work, bool with_gradients);

}  // namespace accel::detail
