#include "support/gpu/simulated_gpu.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include "support/gpu/host_memory.hpp"
#include "support/gpu/late_backend.hpp"
#include "support/gpu/recording.hpp"
#include "support/gpu/timeline.hpp"

namespace accel::tests {
namespace {

// Added to every address on the device, which no process can then read.
constexpr ptrdiff_t out_of_reach = ptrdiff_t{1} << 60;

int simulated_count = 0;
thread_local c10::DeviceIndex selected_index = 0;
// A process uses one device, so all share their streams.
thread_local int selected_stream = 0;

std::byte* host_address(const void* address) {
  return static_cast<std::byte*>(const_cast<void*>(address)) - out_of_reach;
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device(simulated_type, selected_index);
    if (bytes == 0) return {nullptr, device};
    TORCH_CHECK_WITH(OutOfMemoryError, !refuses_allocation || !refuses_allocation(bytes),
                     "The simulated GPU is out of memory");
    auto* memory = static_cast<std::byte*>(c10::alloc_cpu(bytes));
    Timeline::instance().allocate(memory, bytes, selected_stream);
    const auto release = [](void* first) {
      Timeline::instance().free(static_cast<std::byte*>(first));
      c10::free_cpu(first);
    };
    return {memory + out_of_reach, memory, release, device};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(host_address(target), host_address(source), bytes);
  }
};

struct DeviceGuards final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::Device device, int id) {
    return c10::Stream(c10::Stream::UNSAFE,
                       {simulated_type, device.has_index() ? device.index() : selected_index}, id);
  }
  static int id(const c10::Stream& stream) { return static_cast<int>(stream.id()); }

  [[nodiscard]] c10::DeviceType type() const override { return simulated_type; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(simulated_count);
  }
  [[nodiscard]] c10::Device getDevice() const override { return {simulated_type, selected_index}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    selected_index = device.index();
  }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    return {simulated_type, std::exchange(selected_index, device.index())};
  }

  [[nodiscard]] c10::Stream getStream(c10::Device device) const override {
    return stream(device, selected_stream);
  }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override {
    return stream(device, 0);
  }
  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device device,
                                                    bool /*high*/) const override {
    static std::atomic<int> taken = 0;
    return stream(device, 1 + (taken++ % (Timeline::streams - 1)));
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream other) const override {
    return stream(other.device(), std::exchange(selected_stream, id(other)));
  }
  void synchronizeStream(const c10::Stream& other) const override {
    Timeline::instance().wait_on_host(Timeline::instance().mark(id(other)));
    finish_copies_to_host();
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& other) const override {
    Timeline::instance().record(static_cast<std::byte*>(data.get_context()), id(other));
  }

  void record(void** event, const c10::Stream& other, c10::DeviceIndex index,
              c10::EventFlag /*flag*/) const override {
    destroyEvent(*event, index);
    *event = new Timeline::Clock(Timeline::instance().mark(id(other)));
  }
  void block(void* event, const c10::Stream& other) const override {
    Timeline::instance().wait(id(other), *static_cast<Timeline::Clock*>(event));
  }
  bool queryEvent(void* event) const override {
    Timeline::instance().wait_on_host(*static_cast<Timeline::Clock*>(event));
    return true;
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Timeline::Clock*>(event);
  }
};

struct DeviceHooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  bool isPinnedPtr(const void* /*data*/) const override { return false; }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override {
    return c10::GetDefaultCPUAllocator();
  }
  [[nodiscard]] const at::Generator& getDefaultGenerator(
      c10::DeviceIndex /*index*/) const override {
    static const at::Generator generator = at::detail::createCPUGenerator();
    return generator;
  }
};

class SimulatedGpus final : public detail::Gpus {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return simulated_type; }
  [[nodiscard]] int count() const override { return simulated_count; }
  [[nodiscard]] std::string identity(c10::Device device) const override { return device.str(); }
  [[nodiscard]] c10::intrusive_ptr<c10d::Backend> connect(
      const detail::BackendRequest& request) const override {
    return make_late_backend(request);
  }
  [[nodiscard]] std::unique_ptr<detail::GpuRecording> record(
      detail::GpuRecording* /*earlier*/, c10::function_ref<void()> work) const override {
    return std::make_unique<SimulatedRecording>(work);
  }
  bool pin(void* pages, size_t bytes) const override {
    note_pinned(pages, bytes);
    return true;
  }
  void unpin(void* pages) const noexcept override { note_unpinned(pages); }
};

}  // namespace

const detail::Gpus& simulated_gpus() {
  static const auto* const gpus = new SimulatedGpus;
  return *gpus;
}

void simulate_gpus(int count) {
  simulated_count = count;
  c10::register_privateuse1_backend("simulated");
  c10::SetAllocator(simulated_type, new DeviceAllocator);
  c10::impl::registerDeviceGuard(simulated_type, new DeviceGuards);
  at::RegisterPrivateUse1HooksInterface(new DeviceHooks);
  register_simulated_kernels();
  detail::replace_gpus(&simulated_gpus());
}

at::Tensor reach(const at::Tensor& tensor, bool writes, std::string_view by) {
  if (tensor.is_cpu()) return tensor;
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  std::byte* first = host_address(tensor.const_data_ptr());
  Timeline::instance().use(first, (last + 1) * tensor.element_size(), selected_stream, writes, by);
  auto reached = at::from_blob(first, tensor.sizes(), tensor.strides(), at::dtype(tensor.dtype()));
  reached._set_conj(tensor.is_conj());
  reached._set_neg(tensor.is_neg());
  return reached;
}

}  // namespace accel::tests
