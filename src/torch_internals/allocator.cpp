#include "torch_internals/allocator.hpp"

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "base/block_cache.hpp"

namespace accel::detail {
namespace {

constexpr size_t least_bytes = size_t{64} << 10;

thread_local int reusing_scopes = 0;

// Takes blocks from the cache, or else plain ones from malloc, within which it aligns.
class AligningAllocator final : public c10::Allocator {
 public:
  // Tensors may outlive static objects.
  static AligningAllocator& instance() {
    static auto* const allocator = new AligningAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes >= least_bytes) {
      const std::scoped_lock lock(mutex_);
      void* const kept = keepers_ > 0 ? cache_.take(bytes) : nullptr;
      if (kept != nullptr) return {kept, kept, release, c10::Device(c10::kCPU)};
    }
    size_t space = bytes + c10::gAlignment;
    const bool applies = reusing_scopes > 0 && bytes >= least_bytes && space > bytes;
    void* const block = applies ? std::malloc(space) : nullptr;
    // LibTorch's allocator also has the error that callers know as "out of memory".
    if (block == nullptr) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    void* data = block;
    std::align(c10::gAlignment, bytes, data, space);
    const std::scoped_lock lock(mutex_);
    blocks_[data] = block;
    return {data, data, release, c10::Device(c10::kCPU)};
  }

  // oneDNN frees by address alone, so one function must serve both kinds of block.
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  static void install() {
    if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) c10::SetCPUAllocator(&instance());
  }

  void add_keepers(int count) {
    const std::scoped_lock lock(mutex_);
    keepers_ += count;
    if (keepers_ == 0) cache_.clear();
  }

 private:
  static void release(void* data) {
    std::unique_lock lock(instance().mutex_);
    if (instance().cache_.give_back(data)) {
      if (instance().keepers_ == 0) instance().cache_.clear();
      return;
    }
    const auto own = instance().blocks_.extract(data);
    lock.unlock();
    own ? std::free(own.mapped()) : c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  }

  std::mutex mutex_;
  std::unordered_map<void*, void*> blocks_;
  BlockCache cache_;
  int keepers_ = 0;
};

}  // namespace

ReuseFreedMemory::ReuseFreedMemory() {
  AligningAllocator::install();
  ++reusing_scopes;
}

ReuseFreedMemory::~ReuseFreedMemory() { --reusing_scopes; }

KeepFreedMemory::KeepFreedMemory() {
  AligningAllocator::install();
  AligningAllocator::instance().add_keepers(1);
}

KeepFreedMemory::~KeepFreedMemory() { AligningAllocator::instance().add_keepers(-1); }

}  // namespace accel::detail
