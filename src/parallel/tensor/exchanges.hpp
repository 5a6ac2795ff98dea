// The differentiable collectives of tensor parallelism.
#pragma once

#include <ATen/core/Tensor.h>

#include "state/job.hpp"

namespace accel::detail {

/// A layer's tensor-parallel ranks.
struct TensorGroup {
  std::weak_ptr<Communicator> ranks;
  int rank = 0;
  int size = 1;
  /// Set under sequence parallelism.
  std::optional<int64_t> sequence_dim{};
  /// Calls of `require_same_input` so far.
  mutable int64_t inputs = 0;
};

std::shared_ptr<TensorGroup> make_tensor_group(const Job& job,
                                               std::optional<int64_t> sequence_dim = {});

/// Collective. Gives the tensor-parallel and context-parallel ranks the first one's random state,
/// since dropout outside the split layers must draw the same mask on all of them.
void share_generators(const Job& job);

/// The forward or backward of an exchange.
struct Move {
  enum class Kind : std::uint8_t {
    Keep,
    Sum,
    Gather,      ///< All-gather along `dim`.
    TakeShare,   ///< This rank's slice of `dim`, without communication.
    SumToShare,  ///< Reduce-scatter along `dim`.
    Swap,        ///< All-to-all. Dim 0 has a row for each rank.
  };
  Kind kind = Kind::Keep;
  int64_t dim = 0;
  double factor = 1;
};

/// Collective. Throws if the ranks give a layer different inputs. To stay cheap, it checks only a
/// model's first inputs and a few later ones.
void require_same_input(const TensorGroup& group, std::string_view layer, const at::Tensor& input);

/// Collective in forward and backward. `layer` is a string literal for error messages.
at::Tensor exchange(const std::shared_ptr<const TensorGroup>& group, std::string_view layer,
                    const at::Tensor& input, Move forward, Move backward);

}  // namespace accel::detail
