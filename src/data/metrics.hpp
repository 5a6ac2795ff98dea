// Gathering per-sample results so that each sample counts once, in the order of the data.
#pragma once

#include <accel/detail/leaves.hpp>

#include "base/report.hpp"
#include "comm/communicator.hpp"
#include "data/active_passes.hpp"

namespace accel::detail {

/// Which of this rank's `count` results are of real samples. Unset if all are. The results are
/// taken to be of the batch in hand or of a whole pass, whichever their number fits.
std::optional<std::vector<int64_t>> real_results(const ActivePasses& passes, int64_t count);

/// The permutation that puts the ranks' concatenated results in the order of the data. Unset if
/// they are in that order already, or if `counts` are not those of a pass.
std::optional<std::vector<int64_t>> order_of_results(const ActivePasses& passes,
                                                     std::span<const int64_t> counts);

/// Collective. `about_lengths` is raised when rows are padded to one length.
void gather_for_metrics(Communicator& ranks, const ActivePasses& passes, const Leaves& leaves,
                        OneTimeWarning& about_lengths);

}  // namespace accel::detail
