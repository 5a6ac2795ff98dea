// A loader's position in a checkpoint.
#pragma once

#include "checkpoint/state/progress.hpp"
#include "data/loader.hpp"

namespace accel::detail {

/// `positions` has one for each rank of the job.
Datum describe_loader(std::vector<LoaderPosition> positions, Snapshot& snapshot);

/// Whether the loader has as many samples and parts as the one that was saved, as far as this rank
/// knows.
bool is_of_same_data(const Loader& loader, const Datum& saved);

/// Checks what was saved, and returns the change for later. Throws `Malformed` if it is no
/// position.
Change plan_loader(Loader& loader, const Datum& saved, std::string_view subject);

}  // namespace accel::detail
