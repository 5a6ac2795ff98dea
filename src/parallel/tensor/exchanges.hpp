// The collectives of tensor parallelism, as autograd sees them.
#pragma once

#include <ATen/core/Tensor.h>

#include "comm/communicator.hpp"

namespace accel::detail {

/// What a divided layer knows of the others.
struct TensorGroup {
  std::weak_ptr<Communicator> ranks;
  int rank = 0;
  int size = 1;
  /// Set under sequence parallelism.
  std::optional<int64_t> sequence_dim{};
  /// Calls of `require_same_input` so far.
  mutable int64_t inputs = 0;
};

/// One direction of an exchange.
struct Move {
  enum class Kind : std::uint8_t {
    Keep,
    Sum,
    Gather,      ///< Joins the ranks' tensors along `dim`.
    TakeShare,   ///< This rank's share of `dim`, without communication.
    SumToShare,  ///< The same of the ranks' sum.
  };
  Kind kind = Kind::Keep;
  int64_t dim = 0;
  double factor = 1;
};

/// Collective. Throws if the ranks give a layer different values. To stay cheap, it compares a
/// model's first inputs and then only a few.
void require_same_input(const TensorGroup& group, std::string_view layer, const at::Tensor& input);

/// Collective, and so is its backward. `layer` names it in messages, and must be a literal.
at::Tensor exchange(const std::shared_ptr<const TensorGroup>& group, std::string_view layer,
                    const at::Tensor& input, Move forward, Move backward);

}  // namespace accel::detail
