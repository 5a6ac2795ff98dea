// A rank's random number generators in a checkpoint: the CPU's, and its GPU's if it has one.
#pragma once

#include "checkpoint/state/progress.hpp"

namespace accel::detail {

/// Serializes this rank's generator states, to be sent to the rank that writes their file.
std::string generator_bytes(c10::Device device);
/// Turns the result of `generator_bytes` into the contents of random_states_<rank>.pkl.
Datum describe_generators(std::string_view bytes, Snapshot& snapshot);
/// Validates the saved states, and returns a function that restores them.
Change plan_generators(const StoredCheckpoint& checkpoint, int rank, c10::Device device);

}  // namespace accel::detail
