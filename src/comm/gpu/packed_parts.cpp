#include "comm/gpu/packed_parts.hpp"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>

#include <map>

namespace accel::detail {
namespace {

// Neighbours in a list that travel in one message, which has a row per rank.
struct Message {
  at::ScalarType dtype;
  std::vector<const PartedTensor*> tensors{};
  /// Where each tensor's part begins in a row, and the length of a row.
  std::vector<int64_t> offsets{0};
};

std::vector<Message> plan_messages(std::span<const PartedTensor> tensors, int ranks, bool widens) {
  constexpr int64_t most_elements = int64_t{1} << 25;  // Bounds the memory of the packed copy.
  constexpr int64_t alignment = 8;  // NCCL is slower on rows that do not begin at 16 bytes.
  std::vector<Message> messages;
  std::map<at::ScalarType, size_t> filling;
  for (const PartedTensor& tensor : tensors) {
    if (tensor.elements == 0) continue;
    const auto dtype = widens ? at::toOpMathType(tensor.dtype) : tensor.dtype;
    const int64_t longest = round_up(divide_up(tensor.elements, ranks), alignment);
    if (!filling.contains(dtype) ||
        (messages[filling[dtype]].offsets.back() + longest) * ranks > most_elements) {
      filling[dtype] = messages.size();
      messages.push_back({.dtype = dtype});
    }
    Message& message = messages[filling[dtype]];
    message.tensors.push_back(&tensor);
    message.offsets.push_back(message.offsets.back() + longest);
  }
  return messages;
}

// The first ranks' parts are one element longer than the others', so a whole tensor is two matrices
// with a row per rank. Calls `visit(matrix, its place in rows)` on each.
template <typename Visit>
void for_each_block(const at::Tensor& whole, const at::Tensor& rows, int64_t offset, Visit visit) {
  const int64_t ranks = rows.size(0);
  const int64_t shorter = whole.numel() / ranks;
  const int64_t longer_parts = whole.numel() % ranks;
  const auto block = [&](Range owners, int64_t length, int64_t first) {
    if (owners.size() == 0 || length == 0) return;
    visit(whole.narrow(0, first, owners.size() * length).view({owners.size(), length}),
          rows.narrow(0, owners.begin, owners.size()).narrow(1, offset, length));
  };
  block({.end = longer_parts}, shorter + 1, 0);
  block({.begin = longer_parts, .end = ranks}, shorter, longer_parts * (shorter + 1));
}

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor).flatten(-2) : tensor;
}

}  // namespace

void gather_packed(Communicator& ranks, std::span<const PartedTensor> tensors, c10::Device device) {
  for (const Message& message : plan_messages(tensors, ranks.size(), /*widens=*/false)) {
    const auto rows =
        at::empty({ranks.size(), message.offsets.back()}, at::dtype(message.dtype).device(device));
    const auto own = at::empty({rows.size(1)}, rows.options());
    for (size_t index = 0; index < message.tensors.size(); ++index) {
      const at::Tensor& part = message.tensors[index]->part;
      own.narrow(0, message.offsets[index], part.numel()).copy_(part);
    }
    ranks.all_gather(rows, own);
    for (size_t index = 0; index < message.tensors.size(); ++index) {
      if (!message.tensors[index]->whole.defined()) continue;
      for_each_block(message.tensors[index]->whole, rows, message.offsets[index],
                     [](const at::Tensor& block, const at::Tensor& place) { block.copy_(place); });
    }
  }
}

void reduce_packed(Communicator& ranks, std::span<const PartedTensor> tensors, c10::Device device) {
  for (const Message& message : plan_messages(tensors, ranks.size(), /*widens=*/true)) {
    const auto rows =
        at::zeros({ranks.size(), message.offsets.back()}, at::dtype(message.dtype).device(device));
    for (size_t index = 0; index < message.tensors.size(); ++index) {
      if (!message.tensors[index]->whole.defined()) continue;
      for_each_block(message.tensors[index]->whole, rows, message.offsets[index],
                     [](const at::Tensor& block, const at::Tensor& place) { place.copy_(block); });
    }
    const auto own = at::empty({rows.size(1)}, rows.options());
    ranks.average_rows(as_real(own), as_real(rows));
    for (size_t index = 0; index < message.tensors.size(); ++index) {
      const PartedTensor& tensor = *message.tensors[index];
      const auto mean = own.narrow(0, message.offsets[index], tensor.part.numel());
      tensor.accumulates ? tensor.part.add_(mean.to(tensor.part.device()))
                         : tensor.part.copy_(mean);
    }
  }
}

}  // namespace accel::detail
