#include "checkpoint/state/tensor_layouts.hpp"

#include <ATen/ops/_validate_sparse_compressed_tensor_args.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/sparse_compressed_tensor.h>
#include <ATen/ops/sparse_coo_tensor.h>
#include <ATen/ops/zeros.h>

#include <array>

#include "base/text.hpp"
#include "checkpoint/state/values.hpp"
#include "parallel/data/sparse_buffers.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// The first slice of `tensor` along each dim in which `like` is expanded.
at::Tensor without_repeats(at::Tensor tensor, const at::Tensor& like) {
  for (int64_t dim = 0; dim < like.dim(); ++dim) {
    if (like.stride(dim) == 0 && like.size(dim) > 1) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

at::Tensor in_sparse_layout(const at::Tensor& values, const at::Tensor& like) {
  const at::Layout layout = like.layout();
  const bool has_blocks = layout == at::kSparseBsr || layout == at::kSparseBsc;
  const auto block_size = [](const at::Tensor& sparse) {
    const auto blocks = sparse.values();
    return blocks.sizes().slice(blocks.dim() - sparse.dense_dim() - 2, 2).vec();
  };
  if (values.layout() == layout && (!has_blocks || block_size(values) == block_size(like)))
    return values;
  if (layout == at::kSparse) return values.to_dense().to_sparse(like.sparse_dim());
  if (!has_blocks) return values.to_dense().to_sparse(layout, std::nullopt, like.dense_dim());
  return values.to_dense().to_sparse(layout, block_size(like), like.dense_dim());
}

}  // namespace

at::Tensor read_sparse(const StoredTensor& stored) {
  constexpr std::array layouts{at::kSparse, at::kSparseCsr, at::kSparseCsc, at::kSparseBsr,
                               at::kSparseBsc};
  const auto damage = [&](std::string_view reason) {
    return Damage(fmt::format("a file's sparse tensor, {}, is malformed: {}", stored.describe(),
                              printable(reason)));
  };
  const SparseParts sparse = stored.sparse.value_or(SparseParts());
  const at::Layout layout = layouts.at(static_cast<size_t>(sparse.layout));
  try {
    require_proportionate(Datum::list({sparse.parts.begin(), sparse.parts.end()}));
    std::vector<at::Tensor> parts;
    parts.reserve(sparse.parts.size());
    for (const auto& part : sparse.parts) parts.push_back(read_tensor(*part));
    const auto options = parts.back().options().layout(layout);
    if (layout == at::kSparse) {
      at::_validate_sparse_coo_tensor_args(parts[0], parts[1], stored.shape);
      // A program can read indices() only if the tensor is marked as coalesced again.
      const at::Tensor listed = at::sparse_coo_tensor(parts[0], parts[1], stored.shape, options);
      const at::Tensor places = at::sparse_coo_tensor(parts[0], at::zeros({listed._nnz()}),
                                                      listed.sizes().slice(0, listed.sparse_dim()));
      return listed._coalesced_(places.coalesce()._indices().equal(parts[0]));
    }
    at::_validate_sparse_compressed_tensor_args(parts[0], parts[1], parts[2], stored.shape, layout);
    return at::sparse_compressed_tensor(parts[0], parts[1], parts[2], stored.shape, options);
  } catch (const c10::Error& error) {
    throw damage(error.what_without_backtrace());
  } catch (const Malformed& error) {
    throw damage(error.what());
  }
}

at::Tensor read_sparse_as_dense(const StoredTensor& stored, const Shape& order) {
  const at::Tensor values = read_sparse(stored).to_dense();
  return flat_memory(at::empty_strided(stored.shape, order, values.options()).copy_(values),
                     {.end = stored.elements});
}

bool is_expanded(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.numel() == 0) return false;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) return true;
  }
  return false;
}

// Bytes are compared, so that NaN equals itself.
bool can_hold(const at::Tensor& target, const at::Tensor& values) {
  if (!is_expanded(target)) return true;
  const auto bytes_of = [](const at::Tensor& tensor) {
    return tensor.clone(at::MemoryFormat::Contiguous).view(-1).view(at::kByte);
  };
  return bytes_of(without_repeats(values, target).expand_as(values)).equal(bytes_of(values));
}

void assign_values(const at::Tensor& target, const at::Tensor& values) {
  if (target.layout() != at::kStrided) {
    return assign_sparse(
        target, in_sparse_layout(values, target).to(target.device(), target.scalar_type()));
  }
  const at::Tensor dense = values.layout() == at::kStrided ? values : values.to_dense();
  without_repeats(target.detach(), target).copy_(without_repeats(dense, target));
}

}  // namespace accel::detail
