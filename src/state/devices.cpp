#include "state/devices.hpp"

#include "base/report.hpp"

namespace accel::detail {

bool runs_on_gpus(const DeviceSettings& settings, const Gpus* available) {
  if (settings.kind == DeviceKind::Cpu) return false;
  if (available != nullptr && available->count() > 0) return true;
  if (settings.kind == DeviceKind::Auto) return false;
  fail("the job asks for GPUs, but {}. Add --cpu to run on CPU ranks.",
       available == nullptr ? "this accel was built without CUDA"
                            : "CUDA finds none: see nvidia-smi and CUDA_VISIBLE_DEVICES");
}

int choose_gpu(const DeviceSettings& settings, int count, int local_rank) {
  for (const int64_t id : settings.gpu_ids) {
    if (id < count) continue;
    fail(
        "gpu_ids names GPU {}, but this process sees only {}. They are numbered from 0 within "
        "CUDA_VISIBLE_DEVICES.",
        id, count);
  }
  if (settings.gpu_ids.empty()) return local_rank % count;
  return static_cast<int>(settings.gpu_ids[local_rank % settings.gpu_ids.size()]);
}

}  // namespace accel::detail
