#pragma once

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <memory>
#include <optional>

#include "base/report.hpp"
#include "comm/communicator.hpp"

namespace accel::detail {

/// A transport for tensors in host memory that reaches any rank: MPI or the store.
class HostTransport : public Communicator {
 public:
  using Communicator::Communicator;

  /// The lowest rank of this group that runs on this rank's host.
  [[nodiscard]] int host() const { return host_; }
  /// Lets this process's pending messages advance.
  virtual void make_progress() {}
  virtual std::shared_ptr<HostTransport> split_transport(int color) = 0;

  std::shared_ptr<Communicator> split(int color) final { return split_transport(color); }
  [[nodiscard]] bool spans_hosts() const final { return spans_hosts_; }
  [[nodiscard]] bool buffers_sends() const final { return true; }
  void cancel() final { cancelled_ = true; }

  /// Throws `RankLost` if an earlier wait has failed, which leaves the ranks out of step for good.
  void require_in_step() const {
    if (is_out_of_step_)
      throw RankLost(labelled("cannot go on: an earlier wait for the other ranks failed"));
  }

  /// `Watch::wait` for one `peer` of this group, or by default for all.
  void wait_for(const std::function<bool()>& ready, std::optional<int> peer = {}) {
    std::span<const int> awaited = (whole_ != nullptr ? whole_ : this)->membership().job_ranks;
    if (peer && whole_ == nullptr) awaited = awaited.subspan(*peer, 1);
    is_out_of_step_ = true;
    watch().wait(ready, awaited, &cancelled_);
    is_out_of_step_ = false;
  }

  /// Runs `work` on this group as a part of a collective of `whole`, which contains it. A wait then
  /// fails if any rank of `whole` leaves, and leaves `whole` out of step too.
  void work_for(HostTransport& whole, c10::function_ref<void()> work) {
    whole.require_in_step();
    whole_ = &whole;
    const auto leave = c10::make_scope_exit([&] {
      whole_ = nullptr;
      whole.is_out_of_step_ = is_out_of_step_;
    });
    work();
  }

 protected:
  int host_ = rank();
  bool spans_hosts_ = false;
  bool is_out_of_step_ = false;

 private:
  std::atomic<bool> cancelled_ = false;
  const HostTransport* whole_ = nullptr;
};

}  // namespace accel::detail
