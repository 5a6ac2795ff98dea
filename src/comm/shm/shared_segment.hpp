#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "base/process.hpp"
#include "comm/communicator.hpp"

namespace accel::detail {

/// Zeroed memory that all ranks of one host have mapped.
///
/// It is an anonymous file (memfd) rather than an `MPI_Win`, whose release is collective and which
/// `MPI_Finalize` unmaps: tensors in it could not outlive the Accelerator. Having no name, it
/// leaves nothing behind after a kill, and the size of /dev/shm does not limit it.
class SharedSegment : public std::enable_shared_from_this<SharedSegment> {
 public:
  /// Collective. Returns null on all ranks if any cannot get the memory or reach rank 0's file.
  static std::shared_ptr<SharedSegment> create(Communicator& host, int64_t bytes);

  ~SharedSegment();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] int64_t size() const { return size_; }

  /// The whole segment as a byte tensor, which keeps it alive.
  at::Tensor bytes();

  /// Makes the whole pages within `bytes` resident in this process, or drops them from it until
  /// they are next touched. Neither changes the contents.
  void map_pages(Range bytes) const;
  void unmap_pages(Range bytes) const;

  /// Frees the file descriptor. `make_private` must not be called afterwards.
  void close_file() { file_ = File(); }

  /// From now on this rank's writes are its own (copy on write). The contents and addresses stay,
  /// provided that no rank writes to the segment while it is still shared there.
  void make_private() noexcept;

 private:
  SharedSegment() = default;
  bool map(int64_t part, int64_t parts);

  File file_;
  std::byte* data_ = nullptr;
  int64_t size_ = 0;
};

}  // namespace accel::detail
