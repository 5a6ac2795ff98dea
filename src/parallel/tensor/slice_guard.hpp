// A model's own code knows nothing of the weights that a trace has cut, and would compute a wrong
// result from their slices.
#pragma once

#include "rewrite/rewrite.hpp"
#include "weights/weight_store.hpp"

namespace accel::detail {

void guard_slice(Weight& weight);

/// Throws for a layer, or for a penalty with a gradient, on a guarded weight. `store` must outlive
/// its use.
std::shared_ptr<const Rewrite> make_slice_check(const WeightStore& store);

/// Makes each later use of a guarded weight throw, as is needed once the check is gone.
void withdraw_guarded_slices(WeightStore& store);

/// While alive, this thread's operators are meant for slices.
class UsingSlices {
 public:
  UsingSlices();
  UsingSlices(const UsingSlices&) = delete;
  UsingSlices& operator=(const UsingSlices&) = delete;
  ~UsingSlices();

 private:
  bool before_;
};

}  // namespace accel::detail
