#pragma once

#include <accel/detail/model_tensors.hpp>
#include <accel/options.hpp>

#include <ATen/core/Tensor.h>

#include <unordered_set>

namespace accel::detail {

/// Nothing for `PrecisionType::NO`.
std::optional<at::ScalarType> dtype_of(PrecisionType precision);

/// While alive, keeps a float32 weight in low precision. Its gradient stays float32, and its exact
/// values live on in a master copy for the optimizer.
class MasterWeight {
 public:
  MasterWeight(at::Tensor weight, at::ScalarType dtype);
  MasterWeight(const MasterWeight&) = delete;
  MasterWeight& operator=(const MasterWeight&) = delete;
  /// Gives the weight its float32 values back.
  ~MasterWeight();

  /// The master, with whatever the program has written to the weight since `publish`.
  const at::Tensor& current();
  /// Rounds the master into the weight.
  void publish();
  /// The caller must round the same values into the weight.
  void overwrite(const at::Tensor& values) const;

 private:
  at::Tensor weight_;
  at::Tensor master_;
};

/// Where `master` does not round to `rounded`, takes the value of `rounded`. Comparing also finds
/// writes through `data()`, which no version counter sees.
void take_changes(const at::Tensor& master, const at::Tensor& rounded);

/// The identities of the weights that can be kept in low precision: float32 ones with two dims or
/// more, outside normalisation layers, whose kernels need float32.
std::unordered_set<void*> find_lowerable(const ModelTensors& model);

/// The identities of distinct parameters or buffers over the same memory, as `set_data` makes them.
/// Giving one of them other memory would untie them.
std::unordered_set<void*> find_aliased(const ModelTensors& model);

}  // namespace accel::detail
