#include "support/gpu/host_memory.hpp"

#include <map>
#include <mutex>

namespace accel::tests {
namespace {

struct HostMemory {
  std::recursive_mutex mutex;
  std::map<const std::byte*, size_t> pinned;
  std::vector<std::pair<at::Tensor, at::Tensor>> arriving;
  CopiedBytes copied;

  [[nodiscard]] bool is_pinned(const at::Tensor& tensor) const {
    const auto* first = static_cast<const std::byte*>(tensor.const_data_ptr());
    const auto after = pinned.upper_bound(first);
    return after != pinned.begin() && first < std::prev(after)->first + std::prev(after)->second;
  }
};

HostMemory& host_memory() {
  static auto* const memory = new HostMemory;  // Tensors may outlive static objects.
  return *memory;
}

}  // namespace

CopiedBytes copied_bytes() {
  const std::scoped_lock lock(host_memory().mutex);
  return host_memory().copied;
}

void note_pinned(const void* pages, size_t bytes) {
  const std::scoped_lock lock(host_memory().mutex);
  host_memory().pinned[static_cast<const std::byte*>(pages)] = bytes;
}

void note_unpinned(const void* pages) {
  const std::scoped_lock lock(host_memory().mutex);
  host_memory().pinned.erase(static_cast<const std::byte*>(pages));
}

void copy_between_memories(const at::Tensor& target, const at::Tensor& source, bool is_to_host,
                           bool non_blocking) {
  HostMemory& memory = host_memory();
  const std::scoped_lock lock(memory.mutex);
  const at::Tensor& on_host = is_to_host ? target : source;
  const bool is_direct =
      non_blocking && target.dtype() == source.dtype() && memory.is_pinned(on_host);
  (is_direct ? memory.copied.direct : memory.copied.others) +=
      static_cast<int64_t>(on_host.nbytes());
  if (is_direct && is_to_host) {
    memory.arriving.emplace_back(target, source.clone());
    return;
  }
  const auto is_read = [&](const auto& copy) { return copy.first.is_alias_of(on_host); };
  if (std::ranges::any_of(memory.arriving, is_read)) finish_copies_to_host();
  target.copy_(source);
}

void finish_copies_to_host() {
  const std::scoped_lock lock(host_memory().mutex);
  for (const auto& [target, values] : std::exchange(host_memory().arriving, {}))
    target.tensor_data().copy_(values);
}

}  // namespace accel::tests
