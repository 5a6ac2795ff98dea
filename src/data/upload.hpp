#pragma once

#include <accel/detail/leaves.hpp>

#include <c10/core/Stream.h>

#include <optional>

namespace accel::detail {

/// Brings batches to a device. Copies to a GPU run on a stream of their own, beside the steps that
/// are still queued there.
class Upload {
 public:
  explicit Upload(c10::Device device);

  /// Starts the copies, and puts their results in the batch. Any thread may call it.
  void start(const Leaves& batch) const;
  /// Starts any copies that `start` has not, and makes the current stream wait for all of them.
  void finish(const Leaves& batch) const;

 private:
  c10::Device device_;
  std::optional<c10::Stream> stream_;
};

}  // namespace accel::detail
