#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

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

  SharedSegment(const SharedSegment&) = delete;
  SharedSegment& operator=(const SharedSegment&) = delete;
  ~SharedSegment();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] int64_t size() const { return size_; }

  /// The whole segment as a byte tensor, which keeps it alive.
  at::Tensor bytes();

  /// Adds the whole pages within these bytes to this process, or takes them away until they are
  /// next touched. Neither changes the contents.
  void map_pages(Range bytes) const;
  void unmap_pages(Range bytes) const;

  /// Frees a file descriptor, at the price of `make_private`.
  void close_file();

  /// From now on this rank's writes are its own (copy on write). The contents and addresses stay,
  /// provided that no rank writes to the segment while it is still shared there.
  void make_private() noexcept;

 private:
  SharedSegment() = default;
  bool map(int64_t part, int64_t parts);

  int file_ = -1;
  std::byte* data_ = nullptr;
  int64_t size_ = 0;
};

}  // namespace accel::detail
