#pragma once

#include <memory>

#include "comm/communicator.hpp"

namespace accel::detail {

/// A transport for tensors in host memory that reaches any rank.
class HostTransport : public Communicator {
 public:
  using Communicator::Communicator;

  /// The lowest rank of this group that runs on this rank's host.
  [[nodiscard]] virtual int host() const = 0;
  /// Lets this process's pending messages advance.
  virtual void make_progress() {}
  virtual std::shared_ptr<HostTransport> split_transport(int color) = 0;

  std::shared_ptr<Communicator> split(int color) final { return split_transport(color); }
};

}  // namespace accel::detail
