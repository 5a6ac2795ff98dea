#include "torch_internals/storage_guard.hpp"

#include <c10/util/accumulate.h>

#include "base/report.hpp"
#include "torch_internals/interception.hpp"

namespace accel::detail {
namespace {

using Held = std::shared_ptr<StorageGuard>;

// The guard rides in the context of the storage's data pointer, so finding it needs no table.
void release_guard(void* context) { delete static_cast<Held*>(context); }

// The size stays, since `torch::save` would take a size of 0 for an empty tensor.
void forbid_access(c10::StorageImpl& storage, const std::string& message) {
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(labelled(message));
}

// LibTorch 2.11 cannot take back `forbid_access`. An explicit instantiation may name private
// members.
template <auto Throws, auto Refresh>
struct Permission {
  friend void allow_access(c10::StorageImpl& storage) {
    storage.*Throws = false;
    (storage.*Refresh)();
  }
};
void allow_access(c10::StorageImpl& storage);
template struct Permission<&c10::StorageImpl::throw_on_immutable_data_ptr_,
                           &c10::StorageImpl::refresh_has_data_ptr_check>;

}  // namespace

at::Tensor StorageGuard::make_tensor(at::IntArrayRef sizes, at::IntArrayRef strides,
                                     const at::TensorOptions& options) {
  auto storage = c10::make_intrusive<c10::StorageImpl>(
      c10::StorageImpl::use_byte_size_t(),
      c10::multiply_integers(sizes) * static_cast<int64_t>(options.dtype().itemsize()),
      at::DataPtr(nullptr, new Held(shared_from_this()), release_guard, options.device()), nullptr,
      /*resizable=*/false);
  storage_ = storage.get();
  forbid_access(*storage_, message_);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(std::move(storage)), c10::DispatchKeySet(options.computeDispatchKey()),
      options.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  set_intercepted(tensor, true);
  return tensor;
}

void StorageGuard::open(bool /*writes*/) { throw_error(message_); }

void StorageGuard::make_plain(const at::Tensor& /*leaf*/) { throw_error(message_); }

void StorageGuard::point_at(void* data) noexcept {
  at::DataPtr& pointer = storage_->_mutable_data_ptr_no_checks();
  const c10::Device device = pointer.device();
  storage_->set_data_ptr_noswap(
      at::DataPtr(data, pointer.release_context(), release_guard, device));
  if (data == nullptr) return forbid_access(*storage_, message_);
  allow_access(*storage_);
}

void StorageGuard::adopt_memory_of(const at::Tensor& values) {
  allow_access(*storage_);
  storage_->set_data_ptr_noswap(std::move(values.storage().mutable_data_ptr()));
  storage_->set_allocator(values.storage().allocator());
  storage_->set_resizable(values.storage().resizable());
  storage_ = nullptr;
}

std::shared_ptr<StorageGuard> guard_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage()) return nullptr;
  const at::DataPtr& pointer =
      tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  const Held* held = pointer.cast_context<Held>(release_guard);
  return held != nullptr ? *held : nullptr;
}

void make_plain(const at::Tensor& leaf) {
  if (const auto guard = guard_of(leaf)) guard->make_plain(leaf);
}

void revoke(const c10::weak_intrusive_ptr<c10::StorageImpl>& storage, const std::string& message) {
  const auto alive = storage.lock();
  if (!alive) return;
  alive->set_data_ptr_noswap(at::DataPtr(nullptr, alive->device()));
  forbid_access(*alive, message);
}

}  // namespace accel::detail
