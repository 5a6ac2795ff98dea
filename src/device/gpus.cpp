#include "device/gpus.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

namespace accel::detail {
namespace {

const Gpus* replacement = nullptr;

}  // namespace

const Gpus* gpus() { return replacement != nullptr ? replacement : built_in_gpus(); }

void replace_gpus(const Gpus* others) { replacement = others; }

at::Tensor host_memory_for(c10::Device device, int64_t bytes) {
  constexpr int64_t least_worth_pinning = int64_t{64} << 10;
  if (device.is_cpu() || bytes < least_worth_pinning) return at::empty({bytes}, at::kByte);
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  // Memory that cannot be pinned is only slower.
  const Gpus* pinner = gpus()->pin(pages, bytes) ? gpus() : nullptr;
  const auto release = [pinner, bytes](void* data) {
    if (pinner != nullptr) pinner->unpin(data);
    munmap(data, bytes);
  };
  return at::from_blob(pages, {bytes}, release, at::kByte);
}

}  // namespace accel::detail
