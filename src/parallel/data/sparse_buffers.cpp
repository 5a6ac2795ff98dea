#include "parallel/data/sparse_buffers.hpp"

#include <accel/detail/codec.hpp>

#include <ATen/Functions.h>
#include <c10/util/hash.h>

#include <algorithm>

#include "base/report.hpp"
#include "comm/operations.hpp"
#include "parallel/data/sparse_gradients.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

void copy_sparse_from_rank(Communicator& ranks, int root, const at::Tensor& tensor) {
  // Whether it is coalesced, and the dtype and shape of each part.
  using Outline = std::tuple<bool, std::vector<std::tuple<at::ScalarType, std::vector<int64_t>>>>;
  const bool is_root = ranks.rank() == root;
  Outline own{tensor.is_sparse() && tensor.is_coalesced(), {}};
  std::vector<at::Tensor> parts = parts_of_sparse(tensor);
  for (const at::Tensor& part : parts)
    std::get<1>(own).emplace_back(part.scalar_type(), part.sizes().vec());
  const auto [is_coalesced, forms] = decode<Outline>(ranks.broadcast_bytes(encode(own), root));
  for (size_t index = 0; !is_root && index < parts.size(); ++index) {
    const auto& [dtype, sizes] = forms.at(index);
    parts[index] = at::empty(sizes, parts[index].options().dtype(dtype));
  }
  copy_from_rank(ranks, root, parts);
  if (is_root) return;
  assign_sparse(tensor, tensor.is_sparse()
                            ? at::_sparse_coo_tensor_unsafe(parts[0], parts[1], tensor.sizes(),
                                                            tensor.options(), is_coalesced)
                            : at::_sparse_compressed_tensor_unsafe(
                                  parts[0], parts[1], parts[2], tensor.sizes(), tensor.options()));
}

// Lists on every rank the entries that any rank has, so that their values form a dense buffer.
void average_sparse_buffer(Communicator& ranks, const at::Tensor& buffer,
                           const BufferSources& sources) {
  at::Tensor own = buffer.detach().to_sparse().coalesce();
  if (sources.weight == 0) own = sparse_zeros_like(own, own.sparse_dim());
  const at::Tensor entries = average_sparse(ranks, own);
  entries._values().zero_();
  const at::Tensor mean = (entries + own).coalesce();
  average_buffers(ranks, {mean._values()}, sources);
  const at::Layout layout = buffer.layout();
  if (layout != at::kSparseBsr && layout != at::kSparseBsc)
    return assign_sparse(buffer, mean.to_sparse(layout));
  const at::Tensor blocks = parts_of_sparse(buffer).back();
  assign_sparse(buffer, mean.to_sparse(layout, blocks.sizes().slice(
                                                   blocks.dim() - buffer.dense_dim() - 2, 2)));
}

}  // namespace

std::vector<at::Tensor> parts_of_sparse(const at::Tensor& sparse) {
  const at::Tensor own = sparse.detach();
  if (own.is_sparse()) return {own._indices(), own._values()};
  if (own.layout() == at::kSparseCsr || own.layout() == at::kSparseBsr)
    return {own.crow_indices(), own.col_indices(), own.values()};
  return {own.ccol_indices(), own.row_indices(), own.values()};
}

uint64_t digest_any_layout(const at::Tensor& tensor) {
  if (tensor.layout() == at::kStrided) return digest(tensor);
  uint64_t sum = 0;
  for (const at::Tensor& part : parts_of_sparse(tensor))
    sum = c10::hash_combine(sum, digest(part.contiguous()));
  return sum;
}

void assign_sparse(const at::Tensor& target, const at::Tensor& source) {
  const at::NoGradGuard no_gradients;
  if (target.is_sparse()) {
    target.copy_(source);
  } else {
    // copy_() would need the same number of entries, block size and dtype of indices.
    replace_data(target, source.to(target.device(), target.scalar_type()));
    bump_version(target);
  }
}

void copy_any_layout_from_rank(Communicator& ranks, int root, std::vector<at::Tensor> tensors) {
  if (ranks.size() == 1) return;
  const auto sparse = std::ranges::stable_partition(
      tensors, [](const at::Tensor& tensor) { return tensor.layout() == at::kStrided; });
  for (const at::Tensor& tensor : sparse) copy_sparse_from_rank(ranks, root, tensor);
  tensors.erase(sparse.begin(), sparse.end());
  copy_from_rank(ranks, root, tensors);
}

void average_sparse_buffers(Communicator& ranks, const std::vector<at::Tensor>& buffers,
                            const BufferSources& sources) {
  if (buffers.empty()) return;
  std::string signature = "the averaging of sparse buffers";
  for (const at::Tensor& buffer : buffers) signature += ", " + describe(buffer);
  ranks.require_same(signature,
                     "Keep buffers the same size on all ranks, or set broadcast_buffers=false.");
  for (const at::Tensor& buffer : buffers) {
    const auto own = static_cast<int64_t>(digest_any_layout(buffer));
    if (std::ranges::count(ranks.all_gather_number(own), own) == ranks.size()) continue;
    if (buffer.is_floating_point() || buffer.is_complex()) {
      average_sparse_buffer(ranks, buffer, sources);
    } else {
      copy_sparse_from_rank(ranks, sources.leader, buffer);
    }
  }
}

}  // namespace accel::detail
