#include "weights/sharding/unit.hpp"

#include <ATen/ops/empty.h>

#include "comm/shm/host_group.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// As LibTorch's allocator aligns, since some kernels round differently otherwise.
constexpr int64_t alignment = 64;

// The byte ranges between this rank's parts.
void for_each_foreign_range(const Unit& unit, c10::function_ref<void(Range)> visit) {
  int64_t begin = 0;
  for (const Unit::Member& member : unit.members) {
    visit({.begin = begin, .end = member.own_bytes.begin});
    begin = member.own_bytes.end;
  }
  visit({.begin = begin, .end = unit.bytes});
}

}  // namespace

void Unit::share_memory(HostGroup& host, std::span<const at::Tensor> weights) {
  int64_t total = 0;
  for (const at::Tensor& weight : weights) {
    total += round_up(weight.numel() * weight.element_size(), alignment);
  }
  shared = host.allocate(total);
  if (shared) shared->close_file();  // A model can have thousands of units.
}

void Unit::add(const Layout& layout, const at::Tensor& shard) {
  const at::ScalarType dtype = layout.dtype;
  const auto width = static_cast<int64_t>(c10::elementSize(dtype));
  const int64_t begin = round_up(bytes, alignment);
  const int64_t elements = layout.slice_elements();
  bytes = begin + (elements * width);
  const Range local = layout.local_elements();
  const Range own{.begin = begin + (local.begin * width), .end = begin + (local.end * width)};
  const auto part =
      shared && own.size() > 0
          ? place_in(shared->bytes().narrow(0, own.begin, own.size()), shard).copy_(shard)
          : shard;
  members.push_back({.tensor = {.elements = elements, .dtype = dtype, .part = part, .whole = {}},
                     .bytes = {.begin = begin, .end = bytes},
                     .own_bytes = own});
}

void Unit::borrow(const std::shared_ptr<Unit>& from, at::ScalarType dtype) {
  home = from;
  const Member& lent = home->members.back();
  const int64_t begin = round_up(bytes, alignment);
  bytes = begin + (lent.tensor.elements * static_cast<int64_t>(c10::elementSize(dtype)));
  members.push_back({.tensor = lent.tensor,
                     .bytes = {.begin = begin, .end = bytes},
                     .own_bytes = {},
                     .home_bytes = lent.bytes});
  members.back().tensor.dtype = dtype;
}

bool Unit::copy_from_home() const {
  if (!home || !home->shared) return false;
  for (size_t index = 0; index < members.size(); ++index) {
    const Range place = members[index].home_bytes;
    home->shared->map_pages(place);
    whole(index).copy_(home->shared->bytes()
                           .narrow(0, place.begin, place.size())
                           .view(members[index].tensor.part.scalar_type()));
  }
  for_each_foreign_range(*home, [&](Range range) { home->shared->unmap_pages(range); });
  return true;
}

at::Tensor Unit::whole(size_t member) const {
  const Range place = members[member].bytes;
  return buffer.narrow(0, place.begin, place.size()).view(members[member].tensor.dtype);
}

void Unit::map() {
  for_each_foreign_range(*this, [&](Range range) { shared->map_pages(range); });
  buffer = shared->bytes();
  is_mapped = true;
}

at::Tensor Unit::release() {
  awaits_gather = false;
  arrival = {};
  last_use = 0;
  auto former = std::exchange(buffer, {});
  if (!std::exchange(is_mapped, false)) return former;
  // Left mapped they would cost no memory, but count towards this process's in every limit and
  // tool.
  for_each_foreign_range(*this, [&](Range range) { shared->unmap_pages(range); });
  return {};
}

}  // namespace accel::detail
