#include "weights/layout.hpp"

#include <ATen/Functions.h>
#include <c10/util/accumulate.h>

#include "torch_internals/tensors.hpp"

namespace accel::detail {

bool Placement::is_on(int rank_in_pipeline) const {
  return std::ranges::binary_search(holders, rank_in_pipeline);
}

bool Placement::is_first_copy() const {
  return holders.front() == pipeline_rank && (cut_dim || tensor_rank == 0);
}

int64_t Placement::held_elements() const {
  return c10::multiply_integers(sizes) / (cut_dim ? tensor_size : 1);
}

int64_t Placement::slice_elements() const { return is_here() ? held_elements() : 0; }

std::vector<Range> Placement::runs(int of_tensor_rank, Range elements) const {
  if (elements.size() == 0) return {};
  if (!cut_dim) return {elements};
  std::vector<Range> found;
  int64_t in_whole = 0;
  int64_t in_slice = 0;
  for (const int64_t part : parts) {
    const int64_t share = part / tensor_size * strides[*cut_dim];
    const int64_t shift = in_whole + (of_tensor_rank * share) - in_slice;
    const Range own{std::max(elements.begin, in_slice), std::min(elements.end, in_slice + share)};
    if (own.size() > 0) found.push_back({own.begin + shift, own.end + shift});
    in_whole += share * tensor_size;
    in_slice += share;
  }
  return found;
}

at::Tensor Placement::slice_of(const at::Tensor& whole) const {
  auto own_sizes = sizes;
  at::Tensor values = untracked(whole);
  if (cut_dim) {
    own_sizes[*cut_dim] /= tensor_size;
    auto shares = values.split_with_sizes(parts, *cut_dim);
    for (at::Tensor& share : shares) share = share.chunk(tensor_size, *cut_dim)[tensor_rank];
    values = at::cat(shares, *cut_dim);
  }
  return at::empty_strided(own_sizes, strides, values.options()).copy_(values);
}

void Placement::assemble(Communicator& ranks, const at::Tensor& slice,
                         const at::Tensor& whole) const {
  for (int source = 0; source < (cut_dim ? tensor_size : 1); ++source) {
    const int root = (holders.front() * tensor_size) + source;
    const at::Tensor piece =
        root == ranks.rank() ? slice.cpu() : at::empty({held_elements()}, slice.scalar_type());
    ranks.broadcast(piece, root);
    if (!whole.defined()) continue;
    int64_t done = 0;
    for (const Range run : runs(source, {.end = piece.numel()})) {
      whole.narrow(0, run.begin, run.size()).copy_(piece.narrow(0, done, run.size()));
      done += run.size();
    }
  }
}

}  // namespace accel::detail
