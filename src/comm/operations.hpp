// The collectives that users call. Each first checks that the ranks agree, and then replaces the
// tensors in `leaves` by new ones. Inputs are never written to.
#pragma once

#include <accel/processes.hpp>

#include "comm/communicator.hpp"

namespace accel::detail {

/// Which sizes of a tensor may differ between ranks.
enum class FreeSizes : std::uint8_t { None, First, All };
/// What ranks compare before a collective, such as "gather(), float32[*, 128]".
std::string describe_call(std::string_view call, const Leaves& leaves,
                          FreeSizes free = FreeSizes::None);

struct Gathered {
  at::Tensor whole;
  /// The number of rows that came from each rank.
  std::vector<int64_t> rows;
  /// Some rank's rows were shorter than another's, and have been filled up with zeros.
  bool is_padded = false;
};
/// Concatenates the ranks' tensors on dim 0, detached. The caller has compared `describe_call`.
Gathered concatenate(Communicator& ranks, const at::Tensor& tensor,
                     FreeSizes free = FreeSizes::All);

ReduceOp reduce_op(Reduction reduction);
/// `reduce` and `broadcast` give detached results.
void reduce(Communicator& ranks, const Leaves& leaves, ReduceOp op);
void broadcast(Communicator& ranks, const Leaves& leaves, int root);
void pad_across_processes(Communicator& ranks, const Leaves& leaves, const PadOptions& options);

/// Overwrites the tensors with `root`'s, in few messages and without bumping their versions. The
/// caller has checked that the ranks' lists match.
void copy_from_rank(Communicator& ranks, int root, const std::vector<at::Tensor>& tensors);

/// Overwrites floating tensors with their mean over the ranks, without bumping their versions.
void average_in_place(Communicator& ranks, const std::vector<at::Tensor>& tensors);

/// Throws unless `root` is one of the ranks.
void check_root(const Communicator& ranks, std::string_view operation, int root);

}  // namespace accel::detail
