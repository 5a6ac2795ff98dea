#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <future>
#include <memory>
#include <vector>

#include "comm/parts.hpp"
#include "comm/shm/shared_segment.hpp"
#include "weights/layout.hpp"

namespace accel::detail {

/// Weights that are gathered together. It lives as long as any of them, handles or not.
///
/// On one host the ranks' shards can lie side by side in shared memory, where they already form the
/// whole weights. Gathering for reading then copies nothing: it maps the other ranks' pages.
///
/// A unit can also be another way to gather weights whose shards belong to its `home`: in low
/// precision, or one of them alone.
struct Unit {
  struct Member {
    /// Without `whole`.
    PartedTensor tensor;
    Range bytes;         ///< In `buffer`.
    Range own_bytes;     ///< This rank's part of those.
    Range home_bytes{};  ///< In the shared memory of `home`.
  };

  /// Collective. Before any `add`, which must then get these weights. Without enough shared memory
  /// it changes nothing.
  void share_memory(HostGroup& host, std::span<const at::Tensor> weights);
  /// Adds a member. `shard` is kept, unless memory is shared.
  void add(const Layout& layout, const at::Tensor& shard);
  /// Adds the last member of `from`, which becomes `home`, to be gathered in `dtype`.
  void borrow(const std::shared_ptr<Unit>& from, at::ScalarType dtype);

  /// A member's elements in `buffer`.
  [[nodiscard]] at::Tensor whole(size_t member) const;

  /// Makes `buffer` the shared memory, which must not be written to.
  void map();
  /// Fills `buffer` out of the shared memory of `home`. Returns false if there is none.
  [[nodiscard]] bool copy_from_home() const;
  /// Undefines `buffer`, and returns it unless it was mapped.
  at::Tensor release();

  int64_t id = 0;
  std::vector<int64_t> enclosing;
  std::vector<Member> members;
  int64_t bytes = 0;
  std::shared_ptr<SharedSegment> shared;
  std::shared_ptr<Unit> home;
  /// Set if the one member is a gradient. Collective: returns this rank's shard of it as it is now.
  std::function<at::Tensor(Communicator&)> find_gradient;

  /// Defined from the moment that this rank asks for the weights until they are evicted.
  at::Tensor buffer;
  bool is_mapped = false;
  bool awaits_gather = false;
  std::shared_future<void> arrival;
  /// 0 if it was only prefetched.
  int64_t last_use = 0;
  int pins = 0;
  /// An operation under way may leave `buffer` different from the shards.
  bool is_spoiled = false;
};

}  // namespace accel::detail
