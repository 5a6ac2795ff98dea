#include "parallel/data/sparse_gradients.hpp"

#include <ATen/Functions.h>

#include <algorithm>

namespace accel::detail {
namespace {

// Joins the ranks' tensors on dim 0, in rank order. Rank r's has `counts[r]` rows.
at::Tensor gather_entries(Communicator& ranks, const at::Tensor& own,
                          std::span<const int64_t> counts) {
  auto sizes = own.sizes().vec();
  const int64_t most = sizes[0] = std::ranges::max(counts);
  const at::Tensor part = at::zeros(sizes, own.options());
  part.narrow(0, 0, own.size(0)).copy_(own);
  sizes[0] *= ranks.size();
  const at::Tensor whole = at::empty(sizes, own.options());
  if (whole.numel() > 0) ranks.all_gather(whole, part);
  std::vector<at::Tensor> parts;
  parts.reserve(counts.size());
  for (const int64_t count : counts)
    parts.push_back(whole.narrow(0, std::ssize(parts) * most, count));
  return at::cat(parts);
}

}  // namespace

at::Tensor sparse_zeros_like(const at::Tensor& like, int64_t sparse_dim) {
  sparse_dim = std::min(sparse_dim, like.dim());
  return at::_sparse_coo_tensor_with_dims(sparse_dim, like.dim() - sparse_dim, like.sizes(),
                                          like.options().layout(at::kSparse));
}

at::Tensor average_sparse(Communicator& ranks, const at::Tensor& own) {
  const at::NoGradGuard no_gradients;
  at::Tensor part = own.detach().coalesce();
  // Ranks may index different numbers of dims, as embedding() and gather() do. The fewest suit all.
  const auto dims = ranks.all_gather_number(part._nnz() > 0 ? part.sparse_dim() : own.dim() + 1);
  const int64_t sparse_dim = std::ranges::min(dims);
  if (sparse_dim > own.dim()) return sparse_zeros_like(own).coalesce();
  if (part.sparse_dim() != sparse_dim) {
    part = part._nnz() > 0 ? part.to_dense().to_sparse(sparse_dim)
                           : sparse_zeros_like(own, sparse_dim);
  }
  const auto counts = ranks.all_gather_number(part._nnz());
  const at::Tensor indices = gather_entries(ranks, part._indices().t(), counts).t().contiguous();
  // As in a dense reduction, 16-bit values are added up in float32.
  const at::Tensor values = gather_entries(ranks, part._values(), counts)
                                .to(c10::promoteTypes(own.scalar_type(), at::kFloat));
  const at::Tensor sum = at::_sparse_coo_tensor_unsafe(indices, values, own.sizes(),
                                                       values.options().layout(at::kSparse))
                             .coalesce();
  return at::_sparse_coo_tensor_unsafe(sum._indices(),
                                       sum._values().div_(ranks.size()).to(own.scalar_type()),
                                       own.sizes(), own.options(), /*is_coalesced=*/true);
}

at::Tensor rows_listed_in(const at::Tensor& gradient, const at::Tensor& values) {
  if (values.dim() == 0) return values;
  if (!gradient.defined()) return values.narrow(0, 0, 0);
  if (!gradient.is_sparse() || gradient.sparse_dim() == 0) return values;
  return values.index_select(0, gradient._indices()[0]);
}

}  // namespace accel::detail
