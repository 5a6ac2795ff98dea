#include <accel/state.hpp>

#include "base/report.hpp"

namespace accel {

Mesh::Mesh(std::array<int, 5> sizes, int rank, int ranks) : sizes_(sizes), rank_(rank) {
  double product = 1;  // Cannot overflow, and is exact wherever it could equal `ranks`.
  for (const int size : sizes) product *= size < 1 ? 0 : size;
  if (product != ranks || ranks < 1) {
    detail::fail(
        "the mesh pipeline {} x replicate {} x shard {} x context {} x tensor {} does not fit {} "
        "ranks. "
        "The sizes must be positive and multiply to the number of ranks.",
        sizes[0], sizes[1], sizes[2], sizes[4], sizes[3], ranks);
  }
  if (rank < 0 || rank >= ranks) detail::fail("a mesh of {} ranks has no rank {}", ranks, rank);
}

Mesh detail::make_mesh(std::array<int, 5> sizes, int rank, int ranks) {
  return {sizes, rank, ranks};
}

int Mesh::size(Axis axis) const { return sizes_.at(static_cast<size_t>(axis)); }

int Mesh::coordinate(Axis axis) const {
  int rest = rank_;
  for (const Axis inner : {Axis::Tensor, Axis::Context, Axis::Shard, Axis::Replicate}) {
    if (inner == axis) break;
    rest /= size(inner);
  }
  return rest % size(axis);
}

int Mesh::data_size() const { return size(Axis::Replicate) * size(Axis::Shard); }

int Mesh::data_rank() const {
  return (coordinate(Axis::Replicate) * size(Axis::Shard)) + coordinate(Axis::Shard);
}

}  // namespace accel
