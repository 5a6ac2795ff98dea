// Sparse gradients, as embedding tables have them, of which only the listed rows travel.
#pragma once

#include "comm/communicator.hpp"

namespace accel::detail {

/// A COO tensor without entries that has the shape, dtype and device of `like`.
at::Tensor sparse_zeros_like(const at::Tensor& like, int64_t sparse_dim = 1);

/// Collective. The mean of the ranks' COO tensors, coalesced, with the same bits on all ranks and
/// on a rerun. It lists every index that some rank lists, even with a value of 0. The caller has
/// checked that shapes and dtypes match.
at::Tensor average_sparse(Communicator& ranks, const at::Tensor& own);

/// The rows of `values` that a sparse `gradient` lists, or all of it for a dense gradient. An
/// undefined gradient lists none.
at::Tensor rows_listed_in(const at::Tensor& gradient, const at::Tensor& values);

}  // namespace accel::detail
