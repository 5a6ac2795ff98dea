#pragma once

#include "config/settings.hpp"
#include "rewrite/rewrite.hpp"
#include "weights/weight_store.hpp"

namespace accel::detail {

/// Overrides autocast for the operators and weights that the lists name. Throws for a name that is
/// no operator. `store` must outlive its use.
std::shared_ptr<const Rewrite> make_cast_lists(const CastSettings& settings,
                                               const WeightStore& store);

/// Whether an entry of `amp_black_weights` is the weight's name, or some of the names in it.
bool names_weight(std::string_view entry, std::string_view weight);

}  // namespace accel::detail
