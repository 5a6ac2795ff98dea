// The only file that needs CUDA's and NCCL's headers.
#include <ATen/cuda/CUDAContext.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/env.h>
#include <dlfcn.h>
#include <torch/csrc/cuda/nccl.h>

#include <filesystem>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "base/report.hpp"
#include "device/gpus.hpp"

namespace accel::detail {
namespace {

// The layout of ProcessGroupNCCL and its options depends on nccl.h, so another version of that
// header would corrupt memory. LibTorch reports the version that it was compiled with.
void require_libtorchs_nccl() {
  const uint64_t theirs = torch::cuda::nccl::version();
  const uint64_t major = theirs >> 32U;
  const uint64_t minor = (theirs >> 16U) & 0xffffU;
  if (major == NCCL_MAJOR && minor == NCCL_MINOR) return;
  fail(
      "accel was built with the nccl.h of NCCL {}.{}, but LibTorch with that of {}.{}. Build accel "
      "with -DLibTorch_NCCL_INCLUDE_DIR set to the folder of the latter.",
      NCCL_MAJOR, NCCL_MINOR, major, minor);
}

// cuDNN's attention and some of LibTorch's kernels are compiled at run time, by NVRTC. In pip's
// wheels that library cannot find its own built-ins, so `import torch` loads both by their paths.
// They lie beside cuBLAS, or for CUDA 12 in a package next to it.
void load_nvrtc() {
  Dl_info cublas{};
  if (dladdr(dlsym(RTLD_DEFAULT, "cublasCreate_v2"), &cublas) == 0) return;
  const auto beside = std::filesystem::path(cublas.dli_fname).parent_path();
  for (const auto& folder : {beside, beside / "../../cuda_nvrtc/lib"}) {
    std::error_code absent;
    for (const auto& file : std::filesystem::directory_iterator(folder, absent)) {
      const std::string name = file.path().filename();
      if (name.starts_with("libnvrtc.so.") || name.starts_with("libnvrtc-builtins.so."))
        dlopen(file.path().c_str(), RTLD_LAZY);
    }
  }
}

struct CudaRecording final : GpuRecording {
  void replay() override { graph.replay(); }

  at::cuda::CUDAGraph graph;
};

class CudaGpus final : public Gpus {
 public:
  CudaGpus() { load_nvrtc(); }

  [[nodiscard]] c10::DeviceType type() const override { return c10::kCUDA; }
  [[nodiscard]] int count() const override { return c10::cuda::device_count(); }

  // An index says nothing, since Slurm can show each rank its own GPU as number 0. To NCCL, ranks
  // whose NCCL_HOSTID differs are on different hosts.
  [[nodiscard]] std::string identity(c10::Device device) const override {
    const auto& uuid = at::cuda::getDeviceProperties(device.index())->uuid.bytes;
    return std::string(std::begin(uuid), std::end(uuid)) +
           c10::utils::get_env("NCCL_HOSTID").value_or("");
  }

  [[nodiscard]] c10::intrusive_ptr<c10d::Backend> connect(
      const BackendRequest& request) const override {
    require_libtorchs_nccl();
    // At normal priority its kernels would queue behind those of the backward that they overlap.
    const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    // LibTorch's watchdog ends the process when a kernel is this late, counted from its launch.
    options->timeout = request.timeout;
    options->global_ranks_in_group.assign(request.job_ranks.begin(), request.job_ranks.end());
    return c10::make_intrusive<c10d::ProcessGroupNCCL>(
        request.store, request.rank, static_cast<int>(request.job_ranks.size()), options);
  }

  [[nodiscard]] std::unique_ptr<GpuRecording> record(
      GpuRecording* earlier, c10::function_ref<void()> work) const override {
    auto recording = std::make_unique<CudaRecording>();
    const auto pool = earlier != nullptr ? static_cast<CudaRecording*>(earlier)->graph.pool()
                                         : at::cuda::graph_pool_handle();
    // The loader's threads and NCCL's watchdog go on calling CUDA meanwhile.
    recording->graph.capture_begin(pool, cudaStreamCaptureModeThreadLocal);
    std::exception_ptr error;
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
    try {
      recording->graph.capture_end();
    } catch (const c10::Error&) {
      if (!error) throw;
    }
    if (error) std::rethrow_exception(error);
    return recording;
  }

  bool pin(void* pages, size_t bytes) const override {
    return succeeded(cudaHostRegister(pages, bytes, cudaHostRegisterPortable));
  }

  void unpin(void* pages) const noexcept override { succeeded(cudaHostUnregister(pages)); }

 private:
  // An error that is not fetched would be blamed on LibTorch's next kernel.
  static bool succeeded(cudaError_t result) {
    if (result != cudaSuccess) static_cast<void>(cudaGetLastError());
    return result == cudaSuccess;
  }
};

}  // namespace

const Gpus* built_in_gpus() {
  static const auto* const cuda = new CudaGpus;  // Pinned tensors may outlive static objects.
  return cuda;
}

}  // namespace accel::detail
