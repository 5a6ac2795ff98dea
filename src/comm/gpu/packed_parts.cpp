#include "comm/gpu/packed_parts.hpp"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>

#include <map>

#include "base/report.hpp"

namespace accel::detail {
namespace {

// NCCL is slower on rows that do not begin at 16 bytes, and no dtype is wider.
constexpr int64_t row_alignment = 16;

int64_t width_of(at::ScalarType dtype) { return static_cast<int64_t>(c10::elementSize(dtype)); }

// Neighbours in a list that travel in one message, which has a row of bytes per rank.
struct Message {
  at::ScalarType dtype;
  std::vector<const PartedTensor*> tensors{};
  /// Where each tensor's part begins in a row, and the length of a row.
  std::vector<int64_t> offsets{0};
};

enum class Purpose : std::uint8_t { Gather, Reduce };

// A gather moves bytes, so it takes any mixture of dtypes.
std::vector<Message> plan_messages(Communicator& ranks, std::span<const PartedTensor> tensors,
                                   Purpose purpose) {
  constexpr int64_t most_unreserved = int64_t{128} << 20;
  const at::Tensor& reserved = ranks.workspace();
  const int64_t longest_row =
      (reserved.defined() ? reserved.numel() : most_unreserved) / (ranks.size() + 1);
  std::vector<Message> messages;
  std::map<at::ScalarType, size_t> filling;
  for (const PartedTensor& tensor : tensors) {
    if (tensor.elements == 0) continue;
    const bool gathers = purpose == Purpose::Gather;
    const auto sent = gathers ? tensor.dtype : at::toOpMathType(tensor.dtype);
    const auto kind = gathers ? at::kByte : sent;
    const int64_t bytes =
        round_up(divide_up(tensor.elements, ranks.size()) * width_of(sent), row_alignment);
    if (!filling.contains(kind) || messages[filling[kind]].offsets.back() + bytes > longest_row) {
      filling[kind] = messages.size();
      messages.push_back({.dtype = kind});
    }
    Message& message = messages[filling[kind]];
    message.tensors.push_back(&tensor);
    message.offsets.push_back(message.offsets.back() + bytes);
  }
  return messages;
}

// A message's bytes on the GPU: a row for each rank, and one more for this rank's own.
struct Packing {
  Packing(Communicator& ranks, const Message& message, c10::Device device) {
    const int64_t row = message.offsets.back();
    const int64_t bytes = row * (ranks.size() + 1);
    at::Tensor memory = ranks.workspace();
    if (!memory.defined() || memory.numel() < bytes) memory = allocate(ranks, bytes, device);
    own = memory.narrow(0, 0, row);
    rows = memory.narrow(0, row, bytes - row).view({ranks.size(), row});
  }

  static at::Tensor allocate(const Communicator& ranks, int64_t bytes, c10::Device device) try {
    return at::empty({bytes}, at::dtype(at::kByte).device(device));
  } catch (const c10::OutOfMemoryError&) {
    if (ranks.size() == 1) throw;
    Watch::end_process(fmt::format(
        "the GPU has no {} MiB left for a message that the other ranks already expect, so the job "
        "cannot go on",
        divide_up(bytes, 1 << 20)));
  }

  at::Tensor own;
  at::Tensor rows;
};

// The first ranks' parts are one element longer than the others', so a whole tensor is two matrices
// with a row per rank. Calls `visit(matrix, its place in rows)` on each.
template <typename Visit>
void for_each_block(const at::Tensor& whole, const at::Tensor& rows, int64_t first_byte,
                    Visit visit) {
  const int64_t ranks = rows.size(0);
  const int64_t shorter = whole.numel() / ranks;
  const int64_t longer_parts = whole.numel() % ranks;
  const auto block = [&](Range owners, int64_t length, int64_t first) {
    if (owners.size() == 0 || length == 0) return;
    visit(whole.narrow(0, first, owners.size() * length).view({owners.size(), length}),
          rows.narrow(0, owners.begin, owners.size())
              .narrow(1, first_byte / rows.element_size(), length));
  };
  block({.end = longer_parts}, shorter + 1, 0);
  block({.begin = longer_parts, .end = ranks}, shorter, longer_parts * (shorter + 1));
}

at::Tensor real_view(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor).flatten(-2) : tensor;
}

at::Tensor elements_at(const at::Tensor& row, int64_t first_byte, at::ScalarType dtype,
                       int64_t count) {
  return row.narrow(0, first_byte, count * width_of(dtype)).view(dtype);
}

// A copy between devices that also converts would allocate, or convert in pageable memory.
void upload(const at::Tensor& target, const at::Tensor& part, const at::Tensor& spare_bytes) {
  if (part.device() == target.device() || part.dtype() == target.dtype()) {
    target.copy_(part, /*non_blocking=*/true);
    return;
  }
  const at::Tensor spare = spare_bytes.view(-1).view(part.scalar_type());
  for (int64_t begin = 0; begin < part.numel(); begin += spare.numel()) {
    const int64_t count = std::min(spare.numel(), part.numel() - begin);
    target.narrow(0, begin, count)
        .copy_(spare.narrow(0, 0, count).copy_(part.narrow(0, begin, count), true));
  }
}

void keep_mean(const PartedTensor& tensor, const at::Tensor& mean, const at::Tensor& spare_bytes) {
  const at::Tensor& part = tensor.part;
  const bool is_offloaded = part.device() != mean.device();
  const at::Tensor sum =
      is_offloaded ? elements_at(spare_bytes.view(-1), 0, part.scalar_type(), part.numel()) : part;
  if (is_offloaded && tensor.accumulates) sum.copy_(part, /*non_blocking=*/true);
  tensor.accumulates ? sum.add_(mean) : sum.copy_(mean);
  if (is_offloaded) part.copy_(sum, /*non_blocking=*/true);
}

}  // namespace

void reserve_packing(Communicator& ranks, int64_t bytes, c10::Device device) {
  constexpr int64_t most_padded_tensors = 256;
  const int64_t row = divide_up(bytes, ranks.size()) + (most_padded_tensors * row_alignment);
  const int64_t total = round_up(row, row_alignment) * (ranks.size() + 1);
  at::Tensor& memory = ranks.workspace();
  if (memory.defined() && memory.numel() >= total) return;
  memory = at::empty({total}, at::dtype(at::kByte).device(device));
}

void gather_packed(Communicator& ranks, std::span<const PartedTensor> tensors, c10::Device device) {
  for (const Message& message : plan_messages(ranks, tensors, Purpose::Gather)) {
    const auto [own, rows] = Packing(ranks, message, device);
    for (size_t index = 0; index < message.tensors.size(); ++index) {
      const PartedTensor& tensor = *message.tensors[index];
      upload(elements_at(own, message.offsets[index], tensor.dtype, tensor.part.numel()),
             tensor.part, rows);
    }
    ranks.all_gather(rows, own);
    for (size_t index = 0; index < message.tensors.size(); ++index) {
      const PartedTensor& tensor = *message.tensors[index];
      if (!tensor.whole.defined()) continue;
      for_each_block(tensor.whole, rows.view(tensor.dtype), message.offsets[index],
                     [](const at::Tensor& block, const at::Tensor& place) { block.copy_(place); });
    }
  }
}

void reduce_packed(Communicator& ranks, std::span<const PartedTensor> tensors, c10::Device device) {
  for (const Message& message : plan_messages(ranks, tensors, Purpose::Reduce)) {
    const auto [own, row_bytes] = Packing(ranks, message, device);
    const at::Tensor rows = row_bytes.view(message.dtype);
    const auto is_absent = [](const PartedTensor* tensor) { return !tensor->whole.defined(); };
    if (std::ranges::any_of(message.tensors, is_absent)) rows.zero_();
    for (size_t index = 0; index < message.tensors.size(); ++index) {
      if (is_absent(message.tensors[index])) continue;
      for_each_block(message.tensors[index]->whole, rows, message.offsets[index],
                     [](const at::Tensor& block, const at::Tensor& place) { place.copy_(block); });
    }
    ranks.average_rows(real_view(own.view(message.dtype)), real_view(rows));
    for (size_t index = 0; index < message.tensors.size(); ++index) {
      const PartedTensor& tensor = *message.tensors[index];
      if (!tensor.part.defined()) continue;
      keep_mean(tensor,
                elements_at(own, message.offsets[index], message.dtype, tensor.part.numel()),
                row_bytes);
    }
  }
}

}  // namespace accel::detail
