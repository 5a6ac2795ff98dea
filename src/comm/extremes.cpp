#include "comm/extremes.hpp"

#include <limits>

#include "torch_internals/tensors.hpp"

namespace accel::detail {

bool is_floating_extreme(const at::Tensor& tensor, ReduceOp op) {
  return tensor.is_floating_point() && (op == ReduceOp::Min || op == ReduceOp::Max);
}

// The bits of a positive float rise with its value, and those of a negative one do once all but the
// sign are flipped. The greatest integer is the bits of a NaN.
void reduce_extreme(Communicator& ranks, const at::Tensor& tensor, ReduceOp op) {
  const bool is_double = tensor.scalar_type() == at::kDouble;
  const auto floating = is_double ? at::kDouble : at::kFloat;
  const int64_t greatest =
      is_double ? std::numeric_limits<int64_t>::max() : std::numeric_limits<int32_t>::max();
  const auto mirrored = [&](const at::Tensor& values) {
    return op == ReduceOp::Min ? values.neg() : values;
  };
  const auto flipped = [&](const at::Tensor& bits) {
    return bits.bitwise_xor(greatest).where(bits.lt(0), bits);
  };
  const auto own = untracked(tensor).view(-1);
  const auto bits = mirrored(own.to(floating)).view(is_double ? at::kLong : at::kInt);
  const auto keys = flipped(bits).masked_fill_(own.isnan(), greatest);
  ranks.all_reduce(keys, ReduceOp::Max);
  own.copy_(mirrored(flipped(keys).view(floating)))
      .masked_fill_(keys.eq(greatest), std::numeric_limits<double>::quiet_NaN());
}

}  // namespace accel::detail
