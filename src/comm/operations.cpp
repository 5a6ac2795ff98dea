#include "comm/operations.hpp"

#include <ATen/Functions.h>
#include <ATen/WrapDimUtils.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/report.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// Small tensors are packed into messages of about this size.
constexpr size_t message_bytes = size_t{16} << 20;

at::Tensor dense_copy(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.options()).copy_(tensor.detach());
}

// The dtype in which a reduction of this tensor is meaningful.
at::ScalarType reduction_dtype(const at::Tensor& tensor, ReduceOp op) {
  if (tensor.is_floating_point() || tensor.is_complex()) return tensor.scalar_type();
  if (op == ReduceOp::Mean) return at::kDouble;
  return op == ReduceOp::Sum ? at::kLong : tensor.scalar_type();
}

}  // namespace

std::string describe_call(std::string_view call, const Leaves& leaves, FreeSizes free) {
  std::string text(call);
  for (const at::Tensor* tensor : leaves.tensors) {
    if (tensor->layout() != at::kStrided) {
      fail("{} takes no sparse tensors. Call to_dense() first.", call);
    }
    std::vector<std::string> sizes;
    for (const int64_t size : tensor->sizes()) {
      const bool is_free = free == FreeSizes::All || (free == FreeSizes::First && sizes.empty());
      sizes.push_back(is_free ? "*" : std::to_string(size));
    }
    text += fmt::format(", {}[{}]", dtype_name(tensor->scalar_type()), fmt::join(sizes, ", "));
    // A GPU's tensors take another transport.
    if (!tensor->is_cpu()) text += " on " + c10::DeviceTypeName(tensor->device().type(), true);
  }
  return leaves.structure == "T" ? text : fmt::format("{} in {}", text, leaves.structure);
}

Gathered concatenate(Communicator& ranks, const at::Tensor& tensor, FreeSizes free) {
  const auto own = at::tensor(tensor.sizes(), at::kLong);
  const auto shapes = own.repeat({ranks.size(), 1});
  if (free != FreeSizes::None) ranks.all_gather(shapes, own);
  const auto counts = shapes.select(1, 0).contiguous();
  // The other sizes of a rank without rows mean nothing.
  const auto filled = counts.any().item<bool>() ? shapes.index({counts > 0}) : shapes;
  const auto largest = filled.amax(0);
  std::vector<int64_t> sizes(largest.const_data_ptr<int64_t>(),
                             largest.const_data_ptr<int64_t>() + tensor.dim());
  Gathered gathered{
      .whole = {},
      .rows = {counts.const_data_ptr<int64_t>(), counts.const_data_ptr<int64_t>() + ranks.size()},
      .is_padded = sizes[0] > 0 && (filled != largest).slice(1, 1).any().item<bool>()};

  const auto part =
      tensor.sizes() == sizes ? dense_copy(tensor) : at::zeros(sizes, tensor.options());
  if (tensor.sizes() != sizes && tensor.numel() > 0)
    part.as_strided(tensor.sizes(), part.strides()).copy_(tensor.detach());
  const int64_t most = std::exchange(sizes[0], sizes[0] * ranks.size());
  gathered.whole = at::empty(sizes, part.options());
  ranks.all_gather(gathered.whole, part);
  if (std::ranges::min(gathered.rows) == most) return gathered;
  std::vector<at::Tensor> parts;
  parts.reserve(gathered.rows.size());
  for (const int64_t count : gathered.rows)
    parts.push_back(gathered.whole.narrow(0, std::ssize(parts) * most, count));
  gathered.whole = at::cat(parts);
  return gathered;
}

void reduce(Communicator& ranks, const Leaves& leaves, ReduceOp op) {
  constexpr std::array names{"sum", "mean", "min", "max"};
  ranks.require_same(
      describe_call(fmt::format("reduce(), {}", names.at(static_cast<size_t>(op))), leaves),
      "Pass the same reduction, shapes and dtypes on all ranks.");
  for (at::Tensor* tensor : leaves.tensors) {
    const auto result = dense_copy(tensor->to(reduction_dtype(*tensor, op)));
    if (result.is_complex() && (op == ReduceOp::Sum || op == ReduceOp::Mean)) {
      ranks.all_reduce(at::view_as_real(result), op);
    } else {
      ranks.all_reduce(result.scalar_type() == at::kBool ? result.view(at::kByte) : result, op);
    }
    *tensor = result;
  }
}

void average_in_place(Communicator& ranks, const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> batch;
  size_t bytes = 0;
  const auto send = [&] {
    if (batch.empty()) return;
    const auto message = at::flatten_dense_tensors(batch);
    ranks.all_reduce(message, ReduceOp::Mean);
    at::_foreach_copy_(batch, at::unflatten_dense_tensors(message, batch));
    batch.clear();
    bytes = 0;
  };
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    const auto real = tensor.is_complex() ? at::view_as_real(untracked(tensor)) : untracked(tensor);
    if (bytes >= message_bytes ||
        (!batch.empty() && !batch[0].options().type_equal(real.options())))
      send();
    bytes += batch.emplace_back(real).nbytes();
  }
  send();
}

ReduceOp reduce_op(Reduction reduction) {
  constexpr std::array ops{ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Min, ReduceOp::Max};
  return ops.at(static_cast<size_t>(reduction));
}

void check_root(const Communicator& ranks, std::string_view operation, int root) {
  if (root >= 0 && root < ranks.size()) return;
  fail("{} names rank {}, but the ranks are 0 to {}", operation, root, ranks.size() - 1);
}

void broadcast(Communicator& ranks, const Leaves& leaves, int root) {
  ranks.require_same(describe_call(fmt::format("broadcast(), from rank {}", root), leaves),
                     "Use broadcast_object() where only the sender knows the shapes.");
  check_root(ranks, "broadcast()", root);
  for (at::Tensor* tensor : leaves.tensors) {
    *tensor = dense_copy(*tensor);
    ranks.broadcast(*tensor, root);
  }
}

void pad_across_processes(Communicator& ranks, const Leaves& leaves, const PadOptions& options) {
  std::string call = fmt::format("pad_across_processes(), dim {}", options.dim);
  for (const at::Tensor* tensor : leaves.tensors) call += fmt::format(", {} dims", tensor->dim());
  ranks.require_same(call, "Pass tensors with the same number of dims on all ranks.");
  bool padded_any = leaves.tensors.empty();
  for (at::Tensor* tensor : leaves.tensors) {
    // A batch may hold labels beside the sequences that have this dim.
    if (options.dim < -tensor->dim() || options.dim >= tensor->dim()) continue;
    const int64_t own = tensor->size(options.dim);
    const int64_t most = std::ranges::max(ranks.all_gather_number(own));
    auto sizes = tensor->sizes().vec();
    sizes[at::maybe_wrap_dim(options.dim, tensor->dim())] = most;
    const auto padded = at::full(sizes, options.pad_index, tensor->options());
    padded.narrow(options.dim, options.pad_first ? most - own : 0, own).copy_(*tensor);
    *tensor = padded;
    padded_any = true;
  }
  if (!padded_any) {
    fail("pad_across_processes() was given dim {}, which {} does not have", options.dim,
         describe(*leaves.tensors.front()));
  }
}

void copy_from_rank(Communicator& ranks, int root, const std::vector<at::Tensor>& tensors) {
  if (ranks.size() == 1) return;
  for (size_t first = 0; first < tensors.size();) {
    std::vector<at::Tensor> targets;
    std::vector<at::Tensor> parts;
    for (size_t bytes = 0; first < tensors.size() && bytes < message_bytes; ++first) {
      if (tensors[first].numel() == 0) continue;
      targets.push_back(untracked(tensors[first]));
      parts.push_back(dense_copy(targets.back()).view(-1).view(at::kByte));
      bytes += parts.back().nbytes();
    }
    if (parts.empty()) continue;
    const auto message = parts.size() == 1 ? parts[0] : at::cat(parts);
    ranks.broadcast(message, root);
    if (ranks.rank() == root) continue;
    int64_t offset = 0;
    for (size_t index = 0; index < parts.size(); offset += parts[index++].numel()) {
      // The message is not aligned for every dtype, so values come back through their own part.
      const auto& part = parts[index].copy_(message.narrow(0, offset, parts[index].numel()));
      auto values = part.view(targets[index].scalar_type()).view(targets[index].sizes());
      // An expanded buffer, such as a mask, holds each value once and refuses a full write.
      for (int64_t dim = 0; dim < values.dim(); ++dim) {
        if (targets[index].stride(dim) != 0) continue;
        targets[index] = targets[index].narrow(dim, 0, 1);
        values = values.narrow(dim, 0, 1);
      }
      targets[index].copy_(values);
    }
  }
}

}  // namespace accel::detail
