// Sparse gradients, such as an embedding's. Ranks exchange only the rows in use.
#pragma once

#include "comm/communicator.hpp"

namespace accel::detail {

/// An empty COO tensor with the shape, dtype and device of `like`.
at::Tensor sparse_zeros_like(const at::Tensor& like, int64_t sparse_dim = 1);

/// Collective. Returns the coalesced mean of the ranks' COO tensors, bit-identical on all ranks and
/// reruns. It keeps every rank's indices, even where the value is 0. The caller must check that
/// shapes and dtypes match.
at::Tensor average_sparse(Communicator& ranks, const at::Tensor& own);

/// Returns the rows of `values` that `gradient` has: all if it is dense, none if it is undefined.
at::Tensor rows_listed_in(const at::Tensor& gradient, const at::Tensor& values);

}  // namespace accel::detail
