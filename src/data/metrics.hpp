// Gathering per-sample results without the padding of an epoch's last round.
#pragma once

#include <accel/detail/leaves.hpp>

#include "base/report.hpp"
#include "comm/communicator.hpp"
#include "data/pass.hpp"

namespace accel::detail {

/// How many of each rank's results to keep, given that this rank has `results`, one per row of its
/// batch. Empty if all count. Throws if there is padding and `results` is not the number of rows.
std::vector<int64_t> real_results(const Pass* pass, int rank, int64_t results);

/// `pass` may be null. `about_scalars` is raised when a per-rank figure includes padding.
void gather_for_metrics(Communicator& ranks, const Pass* pass, const Leaves& leaves,
                        OneTimeWarning& about_scalars);

}  // namespace accel::detail
