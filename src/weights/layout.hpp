#pragma once

#include <accel/state.hpp>

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "state/groups.hpp"

namespace accel::detail {

/// How tensor parallelism splits a weight.
struct Cut {
  int64_t dim = 0;
  /// Consecutive sections of that dim, such as query, key and value. Each is split evenly.
  std::vector<int64_t> parts{};

  bool operator==(const Cut&) const = default;
};

/// Which elements of a weight this rank holds. It also describes the weight's gradient and
/// optimizer state. Pipeline and tensor parallelism leave a rank its *slice* of the *whole* weight,
/// and sharding leaves it a *shard* of that slice.
struct Layout {
  /// For a tensor that every rank holds whole.
  Layout(const at::Tensor& whole, const Mesh& own_mesh);

  /// Of the whole. A dim that is cut is outermost in memory, so a slice has the same strides.
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  at::ScalarType dtype;
  Mesh mesh;
  std::optional<Cut> cut;
  /// The pipeline ranks that hold it, in ascending order. Empty if all do.
  std::vector<int> stages;
  /// False on a pipeline rank that does not hold it.
  bool is_sharded = false;

  [[nodiscard]] bool is_on(int pipeline_rank) const;
  [[nodiscard]] bool is_here() const { return is_on(mesh.coordinate(Axis::Pipeline)); }
  [[nodiscard]] bool is_model_parallel() const { return cut || !stages.empty(); }
  /// Whether some rank lacks some of its elements.
  [[nodiscard]] bool is_partial() const { return is_sharded || is_model_parallel(); }
  /// Whether the rank at `other` holds the same elements as this one.
  [[nodiscard]] bool is_repeated_at(const Mesh& other) const;
  /// Whether this is the lowest of the ranks that hold its elements, so that it counts them in a
  /// sum.
  [[nodiscard]] bool is_first_copy() const;

  [[nodiscard]] std::vector<int64_t> slice_sizes() const;
  [[nodiscard]] int64_t slice_elements() const { return c10::multiply_integers(slice_sizes()); }
  /// The elements of its slice that this rank holds, counted in memory order.
  [[nodiscard]] Range local_elements() const;
  /// Where those elements of a slice lie in the whole's memory. By default the slice is this
  /// rank's.
  [[nodiscard]] std::vector<Range> runs(Range elements, std::optional<int> tensor_rank = {}) const;

  /// This rank's slice of a tensor of the whole's shape, in new memory.
  [[nodiscard]] at::Tensor slice_of(const at::Tensor& whole) const;
  /// A tensor of a slice's shape, as a vector in memory order. A view, unless its strides differ.
  [[nodiscard]] at::Tensor flatten(const at::Tensor& slice) const;
  /// This rank's elements of `flatten(slice)`.
  [[nodiscard]] at::Tensor shard_of(const at::Tensor& slice) const;
};

/// This tensor-parallel rank's share of each of the consecutive parts of `dim`. It has a gradient.
at::Tensor own_sections(const at::Tensor& whole, int64_t dim, at::IntArrayRef parts,
                        const Mesh& mesh);

/// Collective over `groups.shard` and `groups.model`, where the layout spans them. Assembles
/// `whole` from the ranks' `local` elements. Both are vectors in memory order, and `whole` is
/// undefined on a rank that only sends. The values travel through `device`, on which all ranks must
/// agree.
void gather_whole(const Groups& groups, const Layout& layout, const at::Tensor& local,
                  const at::Tensor& whole, c10::Device device);

}  // namespace accel::detail
