// The host program's arrays as tensors.
#pragma once

#include <accel/accel.h>

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace accel::detail {

/// A view of the host's memory, which it does not own.
class HostArray {
 public:
  /// `name` is what messages call the array. Throws if the description is not that of an array.
  HostArray(const accel_array* array, std::string name);

  /// It shares the host's memory, unless a stride is negative, which LibTorch cannot express.
  [[nodiscard]] at::Tensor read() const;
  /// Throws unless `values` has the array's shape, and a dtype that it can hold.
  void require_room_for(const at::Tensor& values) const;
  /// The values are in the host's memory on return, on a GPU too.
  void write(const at::Tensor& values) const;

 private:
  void view(char* data, const at::TensorOptions& options, int ndim, const int64_t* shape,
            const int64_t* strides);

  std::string name_;
  at::Tensor memory_;
  /// The dims along which `memory_` runs against the array.
  std::vector<int64_t> reversed_;
};

}  // namespace accel::detail
