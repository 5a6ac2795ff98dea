#include "parallel/sequence/attention.hpp"

#include <ATen/Functions.h>

#include <cmath>

#include "parallel/sequence/block_attention.hpp"
#include "torch_internals/autocast.hpp"

namespace accel::detail {
namespace {

at::Tensor causal_mask(int64_t length, c10::Device device) {
  return at::ones({length, length}, at::dtype(at::kBool).device(device)).tril_();
}

// An exported decoder passes its causal mask as a tensor, and an encoder one that hides nothing.
void simplify_mask(AttentionCall& call, int64_t length) {
  if (!call.mask || call.mask->requires_grad() || call.is_causal) return;
  at::Tensor mask = *call.mask;
  for (int64_t dim = 0; dim + 2 < mask.dim(); ++dim) {
    if (mask.stride(dim) == 0) mask = mask.narrow(dim, 0, 1);
  }
  const at::Tensor visible = mask.is_floating_point() ? mask == 0 : mask;
  if (visible.all().item<bool>()) return call.mask.reset();
  // Far below this, a key's weight is 0 in any floating dtype.
  constexpr double hidden = -6e4;
  if (mask.dim() < 2 || mask.size(-1) != length || mask.size(-2) != length ||
      !visible.equal(causal_mask(length, mask.device()).expand_as(visible)) ||
      (mask.is_floating_point() && !(visible | (mask < hidden)).all().item<bool>()))
    return;
  call.mask.reset();
  call.is_causal = true;
}

at::Tensor attend_locally(const AttentionCall& call) {
  const bool is_grouped = call.key.size(-3) != call.query.size(-3) && call.query.size(-3) > 1;
  return at::scaled_dot_product_attention(call.query, call.key, call.value, call.mask, call.dropout,
                                          call.is_causal, call.scale, is_grouped);
}

at::Tensor attend_to_gathered(const Positions& positions, AttentionCall call) {
  call.key = positions.gather(call.key, -2);
  call.value = positions.gather(call.value, -2);
  if (std::exchange(call.is_causal, false)) {
    const at::Tensor causal = causal_mask(positions.length(), call.query.device());
    if (call.mask && call.mask->is_floating_point()) {
      call.mask = at::where(causal, *call.mask, -std::numeric_limits<double>::infinity());
    } else {
      call.mask = call.mask ? *call.mask & causal : causal;
    }
  }
  if (call.mask && call.mask->dim() >= 2 && call.mask->size(-2) > 1)
    call.mask = positions.take(*call.mask, -2);
  return attend_locally(call);
}

// Heads of zeros make their number a multiple of the ranks.
at::Tensor attend_to_own_heads(const Positions& positions, AttentionCall call) {
  const TensorGroup& group = *positions.group();
  const int64_t heads = std::max(call.query.size(-3), call.key.size(-3));
  const auto by_heads = [&](const at::Tensor& tensor) {
    return padded_to(tensor, -3, round_up(tensor.size(-3), group.size))
        .unflatten(-3, {group.size, -1})
        .movedim(-4, 0);
  };
  const auto swapped = [&](const at::Tensor& rows) {
    return exchange(positions.group(), "attention", rows, {Move::Kind::Swap}, {Move::Kind::Swap});
  };
  for (at::Tensor* operand : {&call.query, &call.key, &call.value}) {
    if (const int64_t own = operand->size(-3); own % group.size != 0 && own < heads)
      *operand = operand->repeat_interleave(heads / own, -3);
    *operand = positions.in_order(
        swapped(by_heads(positions.padded(*operand, -2))).movedim(0, -3).flatten(-3, -2), -2);
  }
  if (call.mask && call.mask->dim() >= 3 && call.mask->size(-3) > 1)
    call.mask = by_heads(*call.mask)[group.rank];
  const at::Tensor rows =
      positions.by_rank(attend_locally(call), -2).unflatten(-2, {group.size, -1});
  return swapped(rows.movedim(-3, 0))
      .movedim(0, -4)
      .flatten(-4, -3)
      .narrow(-3, 0, heads)
      .narrow(-2, 0, positions.own_count())
      .clone(at::MemoryFormat::Contiguous);
}

}  // namespace

at::Tensor attend_across_ranks(const std::shared_ptr<const Positions>& positions,
                               AttentionExchange exchange, AttentionCall call) {
  simplify_mask(call, positions->length());
  if (const auto autocast = AutocastState::current(call.query.device().type());
      autocast.enabled && call.query.scalar_type() != at::kDouble) {
    for (at::Tensor* operand : {&call.query, &call.key, &call.value})
      *operand = operand->to(autocast.dtype);
  }
  if (exchange == AttentionExchange::Heads) return attend_to_own_heads(*positions, std::move(call));
  const at::Tensor& query = call.query;
  if (call.mask || call.dropout > 0 || query.dim() != 4 || call.key.size(0) != query.size(0) ||
      call.key.size(1) > query.size(1) ||
      call.key.sizes().slice(0, 2) != call.value.sizes().slice(0, 2))
    return attend_to_gathered(*positions, std::move(call));
  return attend_by_blocks({.positions = positions,
                           .is_causal = call.is_causal,
                           .scale = call.scale.value_or(1 / std::sqrt(query.size(-1))),
                           .by_ring = exchange == AttentionExchange::Ring},
                          query, call.key, call.value);
}

}  // namespace accel::detail
