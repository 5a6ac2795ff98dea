// The collectives that users call. Each first checks that the ranks agree, and then replaces the
// tensors in `leaves` by new ones, detached from autograd. Inputs are never written to.
#pragma once

#include <accel/processes.hpp>

#include <span>

#include "comm/communicator.hpp"

namespace accel::detail {

/// Concatenates the ranks' tensors on dim 0. A scalar counts as one row.
void gather(Communicator& ranks, const Leaves& leaves);

/// Like `gather` for tensors that differ in dim 0. Of rank r's rows, at most `keep[r]` are kept, or
/// all if `keep` is empty.
void gather_rows(Communicator& ranks, const Leaves& leaves, std::span<const int64_t> keep);

ReduceOp reduce_op(Reduction reduction);
void reduce(Communicator& ranks, const Leaves& leaves, ReduceOp op);
void broadcast(Communicator& ranks, const Leaves& leaves, int root);

struct Padding {
  int64_t dim = 0;
  double value = 0;
  bool in_front = false;
};
void pad_across_processes(Communicator& ranks, const Leaves& leaves, const Padding& padding);

/// Overwrites the tensors with `root`'s, in few messages and without bumping their versions. The
/// caller has checked that the ranks' lists match.
void copy_from_rank(Communicator& ranks, int root, const std::vector<at::Tensor>& tensors);

/// Overwrites floating tensors with their mean over the ranks, in the same way.
void average_in_place(Communicator& ranks, const std::vector<at::Tensor>& tensors);

/// Throws unless `root` is one of the ranks.
void check_root(const Communicator& ranks, std::string_view operation, int root);

}  // namespace accel::detail
