// Which processes that reach a store become the ranks of its job.
#pragma once

#include "comm/store/rendezvous.hpp"

namespace accel::detail {

/// Rank 0's part. It waits for all other ranks, and returns a name for this attempt at the job,
/// which no earlier one had. Throws at the time-out, or if two processes claim one rank.
std::string admit_ranks(c10d::Store& store, const Rendezvous& rendezvous, Seconds timeout);

/// The other ranks' part, which returns the same. It also throws if the store is another job's.
std::string ask_for_admission(c10d::Store& store, const Rendezvous& rendezvous, Seconds timeout);

}  // namespace accel::detail
