#include "parallel/data/plain_backward.hpp"

#include "base/report.hpp"
#include "parallel/data/sparse_buffers.hpp"
#include "torch_internals/storage_guard.hpp"

namespace accel::detail {
namespace {

// LibTorch's optimizers and clipping write through data(), which no version counter sees.
uint64_t digest_if_readable(const at::Tensor& tensor) {
  if (!tensor.defined() || guard_of(tensor)) return 0;
  return digest_any_layout(tensor.is_sparse() ? tensor.detach().coalesce() : tensor);
}

}  // namespace

void PlainBackward::note() {
  const Digests now{.weight = digest_if_readable(weight_.tensor()),
                    .gradient = digest_if_readable(weight_.tensor().grad())};
  const auto before = std::exchange(digests_, now);
  if (!before || before->weight == now.weight) return;
  digests_.reset();
  fail(
      "the weight {} was updated between two calls of a plain loss.backward(), so each rank is "
      "training its own model. Call accelerator.backward(loss), and step() on the optimizer that "
      "prepare() returned.",
      weight_.name());
}

void PlainBackward::settle() {
  const auto before = std::exchange(digests_, std::nullopt);
  if (!before) return;
  const at::Tensor& gradient = weight_.tensor().grad();
  if (before->gradient == digest_if_readable(gradient) || is_cleared(gradient)) return;
  fail(
      "the gradient of {} came from a plain loss.backward(), and was changed, as by clipping, "
      "before the ranks had averaged it. Call accelerator.backward(loss), which averages at once.",
      weight_.name());
}

}  // namespace accel::detail
