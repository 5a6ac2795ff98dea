#include "weights/sharding/shard_layout.hpp"

#include <ATen/ops/empty_strided.h>

#include "base/report.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {

ShardLayout::ShardLayout(std::string weight_name, const at::Tensor& weight, int rank, int ranks)
    : name(std::move(weight_name)),
      sizes(weight.sizes().vec()),
      strides(weight.strides().vec()),
      dtype(weight.scalar_type()),
      elements(weight.numel()),
      part(even_part(elements, ranks, rank)) {}

at::Tensor ShardLayout::make_whole(c10::Device device) const {
  return at::empty_strided(sizes, strides, at::dtype(dtype).device(device));
}

at::Tensor ShardLayout::flatten(const at::Tensor& whole) const {
  if (whole.sizes() != sizes) {
    fail("the sharded weight {} has the shape {}, but was given {}", name,
         c10::str(at::IntArrayRef(sizes)), describe(whole));
  }
  at::Tensor dense = whole.layout() == at::kStrided ? whole : whole.detach().to_dense();
  if (dense.strides() != strides || dense.is_conj() || dense.is_neg()) {
    dense = at::empty_strided(sizes, strides, dense.options()).copy_(untracked(dense));
  }
  return flat_memory(dense, {.end = elements});
}

at::Tensor ShardLayout::part_of(const at::Tensor& whole) const {
  return flatten(whole).narrow(0, part.begin, part.size());
}

}  // namespace accel::detail
