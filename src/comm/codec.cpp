#include <accel/detail/codec.hpp>

#include <ATen/ops/empty.h>

#include "base/report.hpp"

namespace accel::detail {

void Encoder::put_tensor(const at::Tensor& tensor) {
  put(tensor.defined());
  if (!tensor.defined()) return;
  if (tensor.layout() != at::kStrided) fail("cannot send a sparse tensor. Call to_dense() first.");
  const auto dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
  put(dense.scalar_type());
  put(dense.sizes().vec());
  if (dense.nbytes() > 0) bytes_.append(static_cast<const char*>(dense.data_ptr()), dense.nbytes());
}

std::string_view Decoder::take(size_t count) {
  if (count > rest_.size()) {
    fail(
        "an object from another rank is shorter than its type. All ranks must pass the same type.");
  }
  const auto taken = rest_.substr(0, count);
  rest_.remove_prefix(count);
  return taken;
}

at::Tensor Decoder::get_tensor() {
  if (!get<bool>()) return {};
  const auto dtype = get<at::ScalarType>();
  auto tensor = at::empty(get<std::vector<int64_t>>(), dtype);
  take(tensor.nbytes()).copy(static_cast<char*>(tensor.data_ptr()), tensor.nbytes());
  return tensor;
}

}  // namespace accel::detail
