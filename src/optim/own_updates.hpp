// The arithmetic of the optimizers in <accel/optimizers.hpp>. The operations and their order are
// those of the Python implementations, so that results agree to the last bits.
#pragma once

#include "optim/own_optimizers.hpp"

namespace accel::detail {

/// Advances a schedule-free group by one step, before its weights are updated. Does nothing for
/// others.
void begin_step(torch::optim::OptimizerOptions& options);

void update_weight(const MuonOptions& options, const at::Tensor& weight, OwnState& state);
void update_weight(const AdamWScheduleFreeOptions& options, const at::Tensor& weight,
                   OwnState& state);
void update_weight(const SGDScheduleFreeOptions& options, const at::Tensor& weight,
                   OwnState& state);
void update_weight(const LomoOptions& options, const at::Tensor& weight, OwnState& state);
void update_weight(const AdaLomoOptions& options, const at::Tensor& weight, OwnState& state);

}  // namespace accel::detail
