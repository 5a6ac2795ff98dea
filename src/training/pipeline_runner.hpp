#pragma once

#include <accel/pipeline.hpp>

#include "parallel/pipeline/schedule.hpp"
#include "training/forward_scope.hpp"
#include "training/training_step.hpp"

namespace accel::detail {

/// Interprets pipeline schedules.
class PipelineRunner {
 public:
  /// Collective. See `Accelerator::pipeline_step`.
  at::Tensor run(TrainingStep& step, const ForwardMode& mode, ManagedModel& model,
                 const PipelineCall& call, const BatchInHand& batch);

 private:
  std::optional<PipelineShape> shape_;
  /// This rank's schedule for `shape_`.
  std::vector<Action> actions_;
};

}  // namespace accel::detail
