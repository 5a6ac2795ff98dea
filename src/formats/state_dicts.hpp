// Finding a model's weights among whatever else a training script saved with them.
#pragma once

#include "formats/datum.hpp"

namespace accel::detail {

/// Whether a name is, or lies below, what a Python module's `get_extra_state()` returned.
bool is_extra_state(std::string_view name);

/// The tensors of the state dict that `saved` is or wraps. Nested keys and places in lists are
/// joined with dots, and values other than tensors are left out. Throws `Malformed` if there is no
/// such dict, or if several could be meant.
///
/// If `entry` is not empty, all tensors below that dotted path are taken instead.
StoredTensors find_state_dict(const Datum& saved, std::string_view entry = {});

/// Selects the tensors whose names begin with `entry` and a dot, and strips that prefix.
StoredTensors tensors_below(const StoredTensors& tensors, std::string_view entry);

}  // namespace accel::detail
