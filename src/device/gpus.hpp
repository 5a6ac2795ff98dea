// All that accel needs of a kind of GPU beyond LibTorch's own device-neutral calls.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <chrono>
#include <string>
#include <vector>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace accel::detail {

/// One rank's view of a group that is to be connected.
struct BackendRequest {
  /// A store whose keys no other group uses.
  c10::intrusive_ptr<c10d::Store> store;
  int rank = 0;
  std::vector<int> job_ranks;
  c10::Device device;
  std::chrono::milliseconds timeout;
};

/// A CUDA graph.
class GpuRecording {
 public:
  virtual ~GpuRecording() = default;
  /// Launches the recorded kernels on the current stream.
  virtual void replay() = 0;
};

class Gpus {
 public:
  virtual ~Gpus() = default;

  [[nodiscard]] virtual c10::DeviceType type() const = 0;
  /// The number of GPUs that this process sees, or 0 without a driver.
  [[nodiscard]] virtual int count() const = 0;
  /// A name that two processes share only if they mean the same physical GPU.
  [[nodiscard]] virtual std::string identity(c10::Device device) const = 0;

  /// Collective. Makes the group's backend, such as `ProcessGroupNCCL`.
  [[nodiscard]] virtual c10::intrusive_ptr<c10d::Backend> connect(
      const BackendRequest& request) const = 0;

  /// Records the kernels that `work` launches on the current stream, which must not be the default
  /// one, and runs none. Throws if `work` waits for the GPU. The recording owns what `work`
  /// allocates, in one pool with `earlier` unless that is null.
  [[nodiscard]] virtual std::unique_ptr<GpuRecording> record(
      GpuRecording* earlier, c10::function_ref<void()> work) const = 0;

  /// Locks whole pages of host memory, so that copies need no staging. Returns whether it could.
  virtual bool pin(void* pages, size_t bytes) const = 0;
  virtual void unpin(void* pages) const noexcept = 0;
};

/// Null in a build without CUDA.
const Gpus* built_in_gpus();

/// `built_in_gpus()`, unless a test has called `replace_gpus` with an object that outlives all
/// tensors.
const Gpus* gpus();
void replace_gpus(const Gpus* others);

/// Uninitialised bytes in host memory, pinned if they are for copies to and from a GPU. LibTorch's
/// pinned allocator would round their number up to a power of two, and never give them back.
at::Tensor host_memory_for(c10::Device device, int64_t bytes);

}  // namespace accel::detail
