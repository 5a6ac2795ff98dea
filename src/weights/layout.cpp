#include "weights/layout.hpp"

#include <ATen/Functions.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "base/report.hpp"
#include "comm/parts.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {

Layout::Layout(const at::Tensor& whole, const Mesh& own_mesh)
    : sizes(whole.sizes().vec()),
      strides(is_dense(whole) ? whole.strides().vec()
                              : at::IntArrayRef(c10::contiguous_strides(sizes)).vec()),
      dtype(whole.scalar_type()),
      mesh(own_mesh) {}

bool Layout::is_on(int pipeline_rank) const {
  return stages.empty() || std::ranges::binary_search(stages, pipeline_rank);
}

bool Layout::is_repeated_at(const Mesh& other) const {
  const auto agrees = [&](Axis axis) { return other.coordinate(axis) == mesh.coordinate(axis); };
  return is_on(other.coordinate(Axis::Pipeline)) && (!cut || agrees(Axis::Tensor)) &&
         (!is_sharded || agrees(Axis::Shard));
}

bool Layout::is_first_copy() const {
  const auto is_first = [&](Axis axis) { return mesh.coordinate(axis) == 0; };
  return mesh.coordinate(Axis::Pipeline) == (stages.empty() ? 0 : stages.front()) &&
         is_first(Axis::Replicate) && is_first(Axis::Context) && (cut || is_first(Axis::Tensor)) &&
         (is_sharded || is_first(Axis::Shard));
}

std::vector<int64_t> Layout::slice_sizes() const {
  auto own = sizes;
  if (cut) own[cut->dim] /= mesh.size(Axis::Tensor);
  return own;
}

Range Layout::local_elements() const {
  if (!is_sharded) return {.end = is_here() ? slice_elements() : 0};
  return even_part(slice_elements(), mesh.size(Axis::Shard), mesh.coordinate(Axis::Shard));
}

std::vector<Range> Layout::runs(Range elements, std::optional<int> tensor_rank) const {
  if (elements.size() == 0 && is_model_parallel()) return {};
  if (!cut) return {elements};
  const int ranks = mesh.size(Axis::Tensor);
  const int rank = tensor_rank.value_or(mesh.coordinate(Axis::Tensor));
  std::vector<Range> found;
  int64_t in_slice = 0;
  for (const int64_t part : cut->parts) {
    const int64_t share = part / ranks * strides[cut->dim];
    const int64_t shift = (in_slice * (ranks - 1)) + (rank * share);
    const Range own{std::max(elements.begin, in_slice), std::min(elements.end, in_slice + share)};
    if (own.size() > 0) found.push_back({own.begin + shift, own.end + shift});
    in_slice += share;
  }
  return found;
}

at::Tensor own_sections(const at::Tensor& whole, int64_t dim, at::IntArrayRef parts,
                        const Mesh& mesh) {
  auto shares = whole.split_with_sizes(parts, dim);
  for (at::Tensor& share : shares)
    share = share.chunk(mesh.size(Axis::Tensor), dim)[mesh.coordinate(Axis::Tensor)];
  return at::cat(shares, dim);
}

at::Tensor Layout::slice_of(const at::Tensor& whole) const {
  at::Tensor values = untracked(whole);
  if (cut) values = own_sections(values, cut->dim, cut->parts, mesh);
  return at::empty_strided(slice_sizes(), strides, values.options()).copy_(values);
}

at::Tensor Layout::flatten(const at::Tensor& slice) const {
  if (slice.sizes() != slice_sizes()) {
    fail("a sharded or model-parallel weight has the shape {} on this rank, but was given {}",
         c10::str(at::IntArrayRef(slice_sizes())), describe(slice));
  }
  at::Tensor dense = slice.layout() == at::kStrided ? slice : slice.detach().to_dense();
  if (dense.strides() != strides || dense.is_conj() || dense.is_neg())
    dense = at::empty_strided(slice.sizes(), strides, dense.options()).copy_(untracked(dense));
  return flat_memory(dense, {.end = slice.numel()});
}

at::Tensor Layout::shard_of(const at::Tensor& slice) const {
  const Range own = local_elements();
  return flatten(slice).narrow(0, own.begin, own.size());
}

void gather_whole(const Groups& groups, const Layout& layout, const at::Tensor& local,
                  const at::Tensor& whole, c10::Device device) {
  const int64_t count = layout.slice_elements();
  const auto options = at::dtype(local.scalar_type()).device(device);
  at::Tensor slice = local;
  if (layout.is_sharded) {
    slice = layout.is_model_parallel() ? at::empty({count}, options) : whole;
    const PartedTensor tensor{
        .elements = count, .dtype = local.scalar_type(), .part = local, .whole = slice};
    gather_parts(*groups.shard, {&tensor, 1}, local.is_cpu() ? device : local.device());
  }
  if (!layout.is_model_parallel()) return;

  const int tensor_size = layout.mesh.size(Axis::Tensor);
  const int stage_size = layout.mesh.size(Axis::Context) * tensor_size;
  const int first = layout.stages.empty() ? 0 : layout.stages.front() * stage_size;
  for (int source = 0; source < (layout.cut ? tensor_size : 1); ++source) {
    const bool sends = first + source == groups.model->rank();
    const at::Tensor piece = sends ? slice.to(device) : at::empty({count}, options);
    groups.model->broadcast(piece, first + source);
    if (!whole.defined()) continue;
    int64_t done = 0;
    for (const Range run : layout.runs({.end = count}, source)) {
      whole.narrow(0, run.begin, run.size()).copy_(piece.narrow(0, done, run.size()));
      done += run.size();
    }
  }
}

}  // namespace accel::detail
