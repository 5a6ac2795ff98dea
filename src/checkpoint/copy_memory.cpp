#include "checkpoint/copy_memory.hpp"

#include "base/machine.hpp"
#include "device/gpus.hpp"

namespace accel::detail {

void CopyMemory::expect(int64_t bytes) {
  // Pages that are never written cost nothing, and leave room for what the estimate misses.
  constexpr int64_t spare = int64_t{64} << 20;
  toucher_ = {};
  if (!device_.is_cpu()) {  // Pinning takes all pages at once.
    take(bytes + spare);
    return;
  }
  memory_.reset();
  toucher_ = std::jthread(
      [bytes, memory = take(bytes + (bytes / 4) + spare)](const std::stop_token& stop) {
        constexpr int64_t page_bytes = 4096;
        auto* data = memory.data_ptr<uint8_t>();
        for (int64_t offset = 0; offset < bytes && !stop.stop_requested(); offset += page_bytes)
          data[offset] = 0;
      });
}

const at::Tensor& CopyMemory::take(int64_t bytes) {
  toucher_ = {};
  if (memory_.defined() && memory_.numel() >= bytes) return memory_;
  memory_.reset();
  memory_ = host_memory_for(device_, bytes);
  prefer_huge_pages(memory_.data_ptr(), bytes);
  return memory_;
}

}  // namespace accel::detail
