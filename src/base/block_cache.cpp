#include "base/block_cache.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <bit>

namespace accel::detail {

void* BlockCache::take(size_t bytes) {
  // Eight sizes for each doubling, so that batches of varying shape find blocks too.
  const size_t step = std::max<size_t>(std::bit_floor(bytes) / 8, 4096);
  const size_t size = (bytes + step - 1) / step * step;
  if (size < bytes) return nullptr;
  void* block = nullptr;
  // The one that was freed last is the most likely to be in the CPU's cache.
  const auto larger = kept_.lower_bound({size + 1, 0});
  if (larger != kept_.begin() && std::prev(larger)->first.first == size) {
    block = kept_.extract(std::prev(larger)).mapped();
    kept_bytes_ -= size;
  } else {
    const size_t peak = std::max(peak_bytes_, used_bytes_ + size);
    while (!kept_.empty() && used_bytes_ + size + kept_bytes_ > peak + (peak / 2)) drop_oldest();
    block = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) {
      clear();
      return nullptr;
    }
    madvise(block, size, MADV_HUGEPAGE);
  }
  in_use_[block] = size;
  used_bytes_ += size;
  peak_bytes_ = std::max(peak_bytes_, used_bytes_);
  return block;
}

bool BlockCache::give_back(void* block) {
  const auto entry = in_use_.extract(block);
  if (!entry) return false;
  kept_[{entry.mapped(), frees_++}] = block;
  used_bytes_ -= entry.mapped();
  kept_bytes_ += entry.mapped();
  return true;
}

void BlockCache::clear() {
  for (const auto& [key, block] : kept_) munmap(block, key.first);
  kept_.clear();
  kept_bytes_ = 0;
  peak_bytes_ = used_bytes_;
}

void BlockCache::drop_oldest() {
  const auto oldest =
      std::ranges::min_element(kept_, {}, [](const auto& entry) { return entry.first.second; });
  munmap(oldest->second, oldest->first.first);
  kept_bytes_ -= oldest->first.first;
  kept_.erase(oldest);
}

}  // namespace accel::detail
