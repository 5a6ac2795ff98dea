#include "parallel/sequence/positions.hpp"

#include <ATen/Functions.h>

namespace accel::detail {

at::Tensor padded_to(const at::Tensor& tensor, int64_t dim, int64_t size) {
  if (tensor.size(dim) == size) return tensor;
  auto sizes = tensor.sizes().vec();
  sizes[at::maybe_wrap_dim(dim, tensor.dim())] = size - tensor.size(dim);
  return at::cat({tensor, at::zeros(sizes, tensor.options())}, dim);
}

Positions::Positions(std::shared_ptr<const TensorGroup> group, int64_t length)
    : group_(std::move(group)), length_(length) {
  for (int rank = 0; rank < group_->size; ++rank) most_ = std::max(most_, count(rank));
  std::vector<int64_t> positions(most_ * group_->size);
  std::vector<int64_t> places(length);
  for (int rank = 0; rank < group_->size; ++rank) {
    int64_t place = rank * most_;
    for (const Range chunk : chunks(rank)) {
      for (int64_t position = chunk.begin; position < chunk.end; ++position, ++place) {
        positions[place] = position;
        places[position] = place;
      }
    }
  }
  const c10::InferenceMode outlives_inference(false);
  positions_ = at::tensor(positions);
  places_ = at::tensor(places);
}

std::array<Range, 2> Positions::chunks(int rank) const {
  const int64_t parts = int64_t{2} * group_->size;
  return {even_part(length_, parts, rank), even_part(length_, parts, parts - 1 - rank)};
}

int64_t Positions::count(int rank) const {
  const auto [early, late] = chunks(rank);
  return early.size() + late.size();
}

at::Tensor Positions::take(const at::Tensor& whole, int64_t dim) const {
  return whole.index_select(
      dim, positions_.narrow(0, group_->rank * most_, own_count()).to(whole.device()));
}

at::Tensor Positions::gather(const at::Tensor& own, int64_t dim) const {
  return in_order(exchange(group_, "sequence", padded(own, dim), {Move::Kind::Gather, dim},
                           {Move::Kind::SumToShare, dim}),
                  dim);
}

at::Tensor Positions::padded(const at::Tensor& own, int64_t dim) const {
  return padded_to(own, dim, most_);
}

at::Tensor Positions::in_order(const at::Tensor& by_rank, int64_t dim) const {
  return by_rank.index_select(dim, places_.to(by_rank.device()));
}

at::Tensor Positions::by_rank(const at::Tensor& whole, int64_t dim) const {
  return whole.index_select(dim, positions_.to(whole.device()));
}

}  // namespace accel::detail
