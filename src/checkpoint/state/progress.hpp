// The small states that say how far training has come. Each `plan_` function checks what was saved,
// and returns the change for later. They throw `Malformed` if it is no such state.
#pragma once

#include <accel/detail/stateful.hpp>

#include "checkpoint/snapshot.hpp"
#include "checkpoint/storage/stored_checkpoint.hpp"
#include "training/managed_optimizer.hpp"
#include "training/managed_scheduler.hpp"

namespace accel::detail {

using Change = std::function<void()>;

/// Accelerate steps a scheduler once per rank in each update, and its files count so.
Datum describe_scheduler(const ManagedScheduler& scheduler, int64_t steps_per_update);
struct SchedulerContext {
  /// Set for a file of Accelerate's.
  std::optional<int64_t> python_ranks;
  std::span<const std::shared_ptr<ManagedOptimizer>> optimizers;
  /// For a scheduler that was made after the load, and so may have changed its optimizer's rates.
  bool sets_rates = false;
};
Change plan_scheduler(ManagedScheduler& scheduler, const Datum& saved,
                      const SchedulerContext& context, std::string_view subject);

Datum describe_scaler(TrainingStep& step);
Change plan_scaler(TrainingStep& step, const Datum& saved);

/// None if there is no state.
Datum describe_compression(TrainingStep& step, Snapshot& snapshot);
/// With null, compression starts afresh.
Change plan_compression(TrainingStep& step, const Datum* saved);

Datum describe_object(const Stateful& object, Snapshot& snapshot);
Change plan_object(const Stateful& object, const Datum& saved, std::string_view subject);

}  // namespace accel::detail
