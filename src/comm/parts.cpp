#include "comm/parts.hpp"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>

#include <algorithm>

#include "comm/gpu/packed_parts.hpp"
#include "torch_internals/cpu_loops.hpp"

namespace accel::detail {
namespace {

// Some elements of one rank's part of one tensor, and where they lie in a row of the stream.
struct Slice {
  const PartedTensor& tensor;
  int64_t part_offset;
  int64_t whole_offset;
  int64_t count;
  int64_t row_offset;

  [[nodiscard]] at::Tensor of_part() const { return tensor.part.narrow(0, part_offset, count); }
  [[nodiscard]] at::Tensor of_whole() const { return tensor.whole.narrow(0, whole_offset, count); }
  [[nodiscard]] at::Tensor of(const at::Tensor& row) const {
    const auto bytes = count * static_cast<int64_t>(c10::elementSize(tensor.dtype));
    return row.narrow(0, row_offset, bytes).view(tensor.dtype);
  }
};

// Every rank's stream has room for the largest part of each tensor, so all have one layout.
class StreamLayout {
 public:
  StreamLayout(std::span<const PartedTensor> tensors, int ranks)
      : tensors_(tensors), ranks_(ranks) {
    constexpr int64_t widest_element = 16;
    for (const PartedTensor& tensor : tensors) {
      const int64_t bytes = divide_up(tensor.elements, ranks) * width(tensor);
      offsets_.push_back(offsets_.back() + round_up(bytes, widest_element));
    }
  }

  [[nodiscard]] int64_t bytes() const { return offsets_.back(); }

  void for_each_slice(int owner, Range chunk, c10::function_ref<void(const Slice&)> visit) const {
    size_t index = std::ranges::upper_bound(offsets_, chunk.begin) - offsets_.begin() - 1;
    for (; index < tensors_.size() && offsets_[index] < chunk.end; ++index) {
      const PartedTensor& tensor = tensors_[index];
      const Range part = even_part(tensor.elements, ranks_, owner);
      const int64_t begin = std::max(chunk.begin, offsets_[index]);
      const int64_t end = std::min(chunk.end, offsets_[index] + (part.size() * width(tensor)));
      if (begin >= end) continue;
      const int64_t first = (begin - offsets_[index]) / width(tensor);
      visit({.tensor = tensor,
             .part_offset = first,
             .whole_offset = part.begin + first,
             .count = (end - begin) / width(tensor),
             .row_offset = begin - chunk.begin});
    }
  }

 private:
  static int64_t width(const PartedTensor& tensor) {
    return static_cast<int64_t>(c10::elementSize(tensor.dtype));
  }

  std::span<const PartedTensor> tensors_;
  int ranks_;
  std::vector<int64_t> offsets_{0};
};

void put(const at::Tensor& target, const at::Tensor& source) {
  if (target.dtype() != source.dtype()) {
    target.copy_(source);
  } else {
    copy_elements(target, source, {.end = target.numel()});
  }
}

void average(const Slice& slice, std::span<const at::Tensor> rows, int own) {
  if (!slice.tensor.part.defined()) return;
  c10::SmallVector<at::Tensor, 8> terms;
  for (int rank = 0; rank < std::ssize(rows); ++rank) {
    if (rank != own) {
      terms.push_back(slice.of(rows[rank]));
    } else if (slice.tensor.whole.defined()) {
      terms.push_back(slice.of_whole());
    }
  }
  const at::Tensor target = slice.of_part();
  const auto wide = at::toOpMathType(target.scalar_type());
  const bool in_place = !slice.tensor.accumulates && wide == target.scalar_type();
  at::Tensor sum = in_place ? target : at::empty_like(target, wide);
  size_t next = 0;
  if (terms.size() > 1 && terms[0].scalar_type() == wide) {
    at::add_out(sum, terms[0], terms[1]);
    next = 2;
  } else if (terms.empty()) {
    sum.zero_();
  } else {
    sum.copy_(terms[next++]);
  }
  for (; next < terms.size(); ++next) sum.add_(terms[next]);
  const double share = 1.0 / static_cast<double>(rows.size());
  if (slice.tensor.accumulates) {
    target.add_(sum, share);
  } else {
    sum.mul_(share);
    if (!in_place) target.copy_(sum);
  }
}

}  // namespace

void gather_parts(Communicator& ranks, std::span<const PartedTensor> tensors, c10::Device device) {
  if (!device.is_cpu()) return gather_packed(ranks, tensors, device);
  const StreamLayout layout(tensors, ranks.size());
  const auto fill = [&](int /*destination*/, Range chunk, const at::Tensor& row) {
    layout.for_each_slice(ranks.rank(), chunk,
                          [&](const Slice& slice) { put(slice.of(row), slice.of_part()); });
  };
  const auto take = [&](Range chunk, std::span<const at::Tensor> rows) {
    for (int rank = 0; rank < ranks.size(); ++rank) {
      layout.for_each_slice(rank, chunk, [&](const Slice& slice) {
        const PartedTensor& tensor = slice.tensor;
        if (!tensor.whole.defined()) return;
        if (rank == ranks.rank() && tensor.part.is_alias_of(tensor.whole)) return;
        put(slice.of_whole(), slice.of(rows[rank]));
      });
    }
  };
  ranks.stream(Communicator::Pattern::AllGather, layout.bytes(), fill, take);
}

void reduce_parts(Communicator& ranks, std::span<const PartedTensor> tensors, c10::Device device) {
  if (!device.is_cpu()) return reduce_packed(ranks, tensors, device);
  const StreamLayout layout(tensors, ranks.size());
  const auto fill = [&](int destination, Range chunk, const at::Tensor& row) {
    layout.for_each_slice(destination, chunk, [&](const Slice& slice) {
      if (slice.tensor.whole.defined()) return put(slice.of(row), slice.of_whole());
      slice.of(row).zero_();
    });
  };
  const auto take = [&](Range chunk, std::span<const at::Tensor> rows) {
    layout.for_each_slice(ranks.rank(), chunk,
                          [&](const Slice& slice) { average(slice, rows, ranks.rank()); });
  };
  ranks.stream(Communicator::Pattern::AllToAll, layout.bytes(), fill, take);
}

}  // namespace accel::detail
