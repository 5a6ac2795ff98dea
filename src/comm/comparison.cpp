#include "comm/comparison.hpp"

#include <ATen/Functions.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

double relative_tolerance(at::ScalarType dtype, int roundings) {
  switch (c10::toRealValueType(dtype)) {
    case at::kDouble:
      return std::ldexp(roundings, -52);
    case at::kFloat:
      return std::ldexp(roundings, -23);
    case at::kHalf:
      return std::ldexp(std::min(roundings, 2), -10);
    case at::kBFloat16:
      return std::ldexp(std::min(roundings, 2), -7);
    default:
      return 0;
  }
}

}  // namespace

std::vector<size_t> find_unequal(Communicator& ranks, const std::vector<at::Tensor>& tensors) {
  if (tensors.empty()) return {};
  std::vector<uint64_t> own(tensors.size());
  std::ranges::transform(tensors, own.begin(), digest);
  // Mostly all are equal, which one vote shows.
  const uint64_t together = std::accumulate(own.begin(), own.end(), uint64_t{0}, mix_seed);
  if (ranks.tally({.fingerprint = static_cast<int64_t>(together)}).fingerprint != Vote::differs)
    return {};
  std::vector<uint64_t> all(own.size() * ranks.size());
  ranks.all_gather(at::from_blob(all.data(), {std::ssize(all)}, at::kLong),
                   at::from_blob(own.data(), {std::ssize(own)}, at::kLong));
  std::vector<size_t> places;
  for (size_t index = 0; index < own.size(); ++index) {
    bool differs = false;
    for (int rank = 0; rank < ranks.size(); ++rank)
      differs = differs || all[(rank * own.size()) + index] != own[index];
    if (differs) places.push_back(index);
  }
  return places;
}

std::optional<int> find_rank_apart(Communicator& ranks, const at::Tensor& tensor, int roundings) {
  if (tensor.numel() == 0) return std::nullopt;
  const at::Tensor own = untracked(tensor);
  const at::Tensor first = own.clone(at::MemoryFormat::Contiguous);
  ranks.broadcast(first, 0);
  const double relative = relative_tolerance(own.scalar_type(), roundings);
  const double tolerance =
      relative > 0 ? relative * first.abs().nan_to_num_(0, 0).max().item<double>() : 0;
  const bool is_apart = !at::allclose(own, first, 0, tolerance, /*equal_nan=*/true);
  const auto verdicts = ranks.all_gather_number(is_apart ? 1 : 0);
  const auto found = std::ranges::find(verdicts, 1);
  if (found == verdicts.end()) return std::nullopt;
  return ranks.membership().job_ranks[found - verdicts.begin()];
}

}  // namespace accel::detail
