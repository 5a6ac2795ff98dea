#include "parallel/data/buffers.hpp"

#include <ATen/Functions.h>

#include <algorithm>

#include "base/report.hpp"
#include "comm/comparison.hpp"
#include "comm/operations.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// An expanded buffer holds each value once, and refuses a full write.
at::Tensor stored_values(const at::Tensor& buffer) {
  at::Tensor values = untracked(buffer);
  for (int64_t dim = 0; dim < values.dim(); ++dim) {
    if (values.stride(dim) == 0 && values.size(dim) > 1) values = values.narrow(dim, 0, 1);
  }
  return values;
}

}  // namespace

// Most buffers are constants. On a GPU, to find that out would make the host wait.
int64_t fingerprint_buffers(const std::vector<at::Tensor>& buffers) {
  const bool reads = std::ranges::all_of(buffers, &at::Tensor::is_cpu);
  uint64_t hash = 0;
  for (const at::Tensor& buffer : buffers)
    hash = mix_seed(mix_seed(hash, buffer.nbytes()), reads ? digest(buffer) : 0);
  return static_cast<int64_t>(hash);
}

void average_buffers(Communicator& ranks, const std::vector<at::Tensor>& buffers,
                     const BufferSources& sources) {
  if (ranks.size() == 1 || buffers.empty()) return;
  size_t bytes = 0;
  for (const at::Tensor& buffer : buffers) bytes += buffer.nbytes();
  if (!sources.have_same_fingerprint) {
    ranks.require_same(fmt::format("the averaging of buffers, {} bytes", bytes),
                       "Keep buffers the same size on all ranks, or set broadcast_buffers=false.");
  }
  std::vector<at::Tensor> changed;
  if (!std::ranges::all_of(buffers, &at::Tensor::is_cpu)) {
    changed = buffers;
  } else if (!sources.have_same_fingerprint) {
    for (const size_t index : find_unequal(ranks, buffers)) changed.push_back(buffers[index]);
  }
  if (changed.empty()) return;

  // A plain mean of equal values would round, and overflow a mask of the lowest float. So ranks
  // average their distances from the leader.
  std::vector<at::Tensor> floating;
  std::vector<at::Tensor> distances;
  for (const at::Tensor& buffer : changed) {
    if (!buffer.is_floating_point() && !buffer.is_complex()) continue;
    distances.push_back(floating.emplace_back(stored_values(buffer)).clone());
  }
  copy_from_rank(ranks, sources.leader, changed);
  const double share =
      sources.are_uneven ? sources.weight / ranks.all_reduce_number(sources.weight, ReduceOp::Mean)
                         : 1;
  for (size_t index = 0; index < floating.size(); ++index) {
    const auto is_equal = distances[index] == floating[index];
    distances[index].sub_(floating[index]).masked_fill_(is_equal, 0);
    if (sources.weight == 0) distances[index].zero_();
    if (share != 1) distances[index].mul_(share);
  }
  average_in_place(ranks, distances);
  for (size_t index = 0; index < floating.size(); ++index) floating[index].add_(distances[index]);
}

}  // namespace accel::detail
