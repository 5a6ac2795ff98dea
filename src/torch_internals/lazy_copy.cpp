#include "torch_internals/lazy_copy.hpp"

#include <c10/core/impl/COW.h>

namespace accel::detail {

at::Tensor lazy_copy(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor.is_privateuseone()) return tensor.clone();
  const c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  const bool can_share =
      storage.allocator() != nullptr && (c10::impl::cow::is_cow_data_ptr(storage.data_ptr()) ||
                                         c10::impl::cow::has_simple_data_ptr(storage));
  return can_share ? tensor._lazy_clone() : tensor.clone();
}

void own_memory(const at::Tensor& tensor) {
  if (tensor.has_storage()) static_cast<void>(tensor.mutable_data_ptr());
}

}  // namespace accel::detail
