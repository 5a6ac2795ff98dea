#include "data/metrics.hpp"

#include <algorithm>

#include "comm/operations.hpp"

namespace accel::detail {
namespace {

// Each rank's real rows, or nothing if the current round has no padding.
std::vector<int64_t> real_rows(const Pass* pass) {
  if (pass == nullptr) return {};
  pass->require_even("gather_for_metrics()");
  const auto& shares = pass->shares();
  if (std::ranges::all_of(shares, [](const Share& share) { return share.real == share.rows; })) {
    return {};
  }
  std::vector<int64_t> rows(shares.size());
  std::ranges::transform(shares, rows.begin(), &Share::real);
  return rows;
}

}  // namespace

std::vector<int64_t> real_results(const Pass* pass, int rank, int64_t results) {
  auto rows = real_rows(pass);
  if (!rows.empty() && results != pass->shares()[rank].rows) {
    fail(
        "gather_for_metrics() was given {} rows for a batch of {} samples, so it cannot tell which "
        "are padding. Reshape to one row per sample, or use the loader's real_rows() and gather().",
        results, pass->shares()[rank].rows);
  }
  return rows;
}

void gather_for_metrics(Communicator& ranks, const Pass* pass, const Leaves& leaves,
                        OneTimeWarning& about_scalars) {
  const auto keep = real_rows(pass);
  for (const at::Tensor* tensor : leaves.tensors) {
    if (tensor->dim() > 0) {
      real_results(pass, ranks.rank(), tensor->size(0));
    } else if (!keep.empty() && pass->shares()[ranks.rank()].rows > 1) {
      about_scalars(
          "gather_for_metrics() was given one number for a batch that includes padding. Pass a "
          "value per sample, or compute it on the loader's real_rows().");
    }
  }
  gather_rows(ranks, leaves, keep);
}

}  // namespace accel::detail
