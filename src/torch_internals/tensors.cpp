#include "torch_internals/tensors.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <fmt/ranges.h>

namespace accel::detail {

void* identity(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

std::string describe(const at::Tensor& tensor) {
  if (!tensor.defined()) return "undefined";
  return fmt::format("{}[{}]", dtype_name(tensor.scalar_type()), fmt::join(tensor.sizes(), ", "));
}

bool is_dense(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.is_non_overlapping_and_dense();
}

bool same_memory_order(const at::Tensor& left, const at::Tensor& right) {
  for (int64_t dim = 0; dim < left.dim(); ++dim) {
    if (left.size(dim) > 1 && left.stride(dim) != right.stride(dim)) return false;
  }
  return true;
}

at::Tensor untracked(const at::Tensor& tensor) { return tensor.variable_data(); }

at::Tensor flat_memory(const at::Tensor& tensor, Range part) {
  return untracked(tensor).as_strided({part.size()}, {1}, tensor.storage_offset() + part.begin);
}

at::Tensor place_in(const at::Tensor& memory, const at::Tensor& like) {
  const auto keep_alive = [memory](void* /*data*/) {};
  const auto options = memory.options().dtype(like.scalar_type());
  if (!is_dense(like)) return at::from_blob(memory.data_ptr(), like.sizes(), keep_alive, options);
  return at::from_blob(memory.data_ptr(), like.sizes(), like.strides(), keep_alive, options);
}

bool is_referenced_elsewhere(const at::Tensor& tensor) {
  return tensor.use_count() > 1 || tensor.storage().use_count() > 1;
}

void move_to_own_memory(const at::Tensor& tensor) {
  const auto& storage = tensor.storage();
  const auto bytes = at::empty({0}, tensor.options().dtype(at::kByte)).set_(storage).clone();
  storage.set_data_ptr_noswap(std::move(bytes.storage().mutable_data_ptr()));
}

int64_t version(const at::Tensor& tensor) { return tensor._version(); }

void bump_version(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }

}  // namespace accel::detail
