#include "torch_internals/tensors.hpp"

#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/variable.h>

#include "torch_internals/interception.hpp"
#include "torch_internals/storage_guard.hpp"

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

at::Tensor place_in(const at::Tensor& memory, const at::Tensor& like,
                    std::optional<at::ScalarType> dtype) {
  const auto keep_alive = [memory](void* /*data*/) {};
  const auto options = memory.options().dtype(dtype.value_or(like.scalar_type()));
  // from_blob would ask CUDA where the address lies, which fails for that of an empty tensor.
  auto maker = at::for_blob(memory.data_ptr(), like.sizes());
  if (is_dense(like)) maker.strides(like.strides());
  return maker.deleter(keep_alive).options(options).target_device(memory.device()).make_tensor();
}

bool is_referenced_elsewhere(const at::Tensor& tensor) {
  return tensor.use_count() > 1 || tensor.storage().use_count() > 1;
}

void move_to_own_memory(const at::Tensor& tensor) {
  const auto& storage = tensor.storage();
  const auto bytes = at::empty({0}, tensor.options().dtype(at::kByte)).set_(storage).clone();
  storage.set_data_ptr_noswap(std::move(bytes.storage().mutable_data_ptr()));
}

const void* storage_identity(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

bool is_all_finite(const at::Tensor& tensor) {
  if (!tensor.defined()) return true;
  return (tensor.is_sparse() ? tensor._values() : tensor).detach().isfinite().all().item<bool>();
}

bool is_cleared(const at::Tensor& gradient) {
  if (!gradient.defined()) return true;
  return !(gradient.is_sparse() ? gradient._values() : gradient).any().item<bool>();
}

uint64_t digest(const at::Tensor& tensor) {
  const auto values = untracked(tensor).cpu();
  const auto dense = is_dense(values) && !guard_of(values) ? values : values.clone();
  return std::hash<std::string_view>()(
      {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()});
}

void replace_data(const at::Tensor& leaf, const at::Tensor& data) {
  auto gradient = std::exchange(leaf.mutable_grad(), {});
  // Autograd's node for the leaf checks gradients against the shape that it was made for.
  auto* record = torch::autograd::impl::get_autograd_meta(leaf);
  if (record != nullptr && leaf.sizes() != data.sizes()) record->grad_accumulator_.reset();
  leaf.set_data(data);
  if (at::sparse_csr::is_sparse_compressed(data)) {  // set_data() keeps the old indices and values.
    const auto* parts = at::sparse_csr::get_sparse_csr_impl(data);
    at::sparse_csr::get_sparse_csr_impl(leaf)->set_member_tensors(
        parts->compressed_indices(), parts->plain_indices(), parts->values(), data.sizes());
  }
  set_intercepted(leaf, guard_of(data) != nullptr);
  leaf.mutable_grad() = std::move(gradient);
}

int64_t version(const at::Tensor& tensor) { return tensor._version(); }

void bump_version(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }

void set_version(const at::Tensor& tensor, int64_t version) {
  auto counter = tensor.unsafeGetTensorImpl()->version_counter();  // Copies share one count.
  if (counter.enabled()) counter.set_version(version);
}

WriteWatch::WriteWatch(const at::Tensor& tensor)
    : counter_(tensor.unsafeGetTensorImpl()->version_counter()),
      seen_(counter_.enabled() ? counter_.current_version() : 0) {}

bool WriteWatch::was_written() const {
  return counter_.enabled() && counter_.current_version() != seen_;
}

}  // namespace accel::detail
