#pragma once

#include <memory>

#include "comm/communicator.hpp"

namespace accel::detail {

/// A communicator for GPUs that copies tensors to the CPU and uses `host`. Ranks that share a GPU
/// need it, since NCCL refuses them.
class StagingCommunicator : public Communicator {
 public:
  explicit StagingCommunicator(std::shared_ptr<Communicator> host)
      : Communicator(host->membership()), host_(std::move(host)) {}

  [[nodiscard]] std::string transport() const override {
    return "host memory and " + host_->transport();
  }
  [[nodiscard]] bool spans_hosts() const override { return host_->spans_hosts(); }
  [[nodiscard]] bool allows_threads() const override { return host_->allows_threads(); }
  void cancel() override { host_->cancel(); }
  void barrier() override { host_->barrier(); }
  Vote tally(Vote own) override { return host_->tally(own); }
  void stream(Pattern pattern, int64_t bytes, Fill fill, Take take) override {
    host_->stream(pattern, bytes, fill, take);
  }

  void all_reduce(const at::Tensor& tensor, ReduceOp op) override;
  void broadcast(const at::Tensor& tensor, int root) override;
  void all_gather(const at::Tensor& whole, const at::Tensor& part) override;
  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override;
  void send(const at::Tensor& tensor, int destination) override;
  void receive(const at::Tensor& tensor, int source) override;
  std::shared_ptr<Communicator> split(int color) override;
  std::shared_ptr<Communicator> split_for_host(int color) override { return host_->split(color); }

 protected:
  [[nodiscard]] Communicator& host() const { return *host_; }

 private:
  std::shared_ptr<Communicator> host_;
};

}  // namespace accel::detail
