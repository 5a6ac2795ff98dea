#include "support/gpu/separate_hosts.hpp"

#include <accel/detail/test_tools.hpp>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device/gpus.hpp"

namespace accel::tests {
namespace {

std::string posed_host() { return "host" + std::to_string(detail::launched_rank()); }

class GpusOfSeparateHosts final : public detail::Gpus {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return real_->type(); }
  [[nodiscard]] int count() const override { return real_->count(); }
  [[nodiscard]] std::string identity(c10::Device device) const override {
    return real_->identity(device) + posed_host();
  }
  [[nodiscard]] c10::intrusive_ptr<c10d::Backend> connect(
      const detail::BackendRequest& request) const override {
    return real_->connect(request);
  }
  [[nodiscard]] std::unique_ptr<detail::GpuRecording> record(
      detail::GpuRecording* earlier, c10::function_ref<void()> work) const override {
    return real_->record(earlier, work);
  }
  bool pin(void* pages, size_t bytes) const override { return real_->pin(pages, bytes); }
  void unpin(void* pages) const noexcept override { real_->unpin(pages); }

 private:
  const detail::Gpus* real_ = detail::built_in_gpus();
};

}  // namespace

void pose_as_separate_hosts() {
  setenv("NCCL_HOSTID", posed_host().c_str(), 1);
  setenv("NCCL_NET", "Socket", 1);
  setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
  static const auto* const separate = new GpusOfSeparateHosts;
  detail::replace_gpus(separate);
}

}  // namespace accel::tests
