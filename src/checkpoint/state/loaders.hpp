// A loader's position in a checkpoint.
#pragma once

#include "checkpoint/state/progress.hpp"
#include "data/loader.hpp"

namespace accel::detail {

/// Merges all ranks' positions into the contents of sampler.bin.
Datum describe_loader(std::vector<LoaderPosition> positions, Snapshot& snapshot);

/// Whether the loader has as many samples and parts as the one that was saved, as far as this rank
/// knows.
bool is_of_same_data(const Loader& loader, const Datum& saved);

/// Validates a saved position, and returns a function that restores it. Throws `Malformed`.
Change plan_loader(Loader& loader, const Datum& saved, std::string_view subject);

}  // namespace accel::detail
