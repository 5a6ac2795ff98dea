// The small states that say how far training has come. Each `plan_` function checks what was saved,
// and returns the change for later. They throw `Malformed` if it is no such state.
#pragma once

#include <accel/detail/stateful.hpp>

#include "checkpoint/snapshot.hpp"
#include "checkpoint/storage/stored_checkpoint.hpp"
#include "data/loader.hpp"
#include "training/managed_scheduler.hpp"

namespace accel::detail {

using Change = std::function<void()>;

Datum describe_scheduler(const ManagedScheduler& scheduler);
Change plan_scheduler(ManagedScheduler& scheduler, const Datum& saved, std::string_view subject);

Datum describe_scaler(TrainingStep& step);
Change plan_scaler(TrainingStep& step, const Datum& saved);

/// `positions` has one for each rank.
Datum describe_loader(const Loader& loader, std::span<const LoaderPosition> positions);
Change plan_loader(Loader& loader, const Datum& saved, int rank, int ranks,
                   std::string_view subject);

/// None if there is no state.
Datum describe_compression(TrainingStep& step, Snapshot& snapshot);
/// With null, compression starts afresh.
Change plan_compression(TrainingStep& step, const Datum* saved);

Datum describe_object(const Stateful& object, Snapshot& snapshot);
Change plan_object(const Stateful& object, const Datum& saved, std::string_view subject);

}  // namespace accel::detail
