#include "data/metrics.hpp"

#include <ATen/Functions.h>

#include <algorithm>
#include <numeric>

#include "comm/operations.hpp"

namespace accel::detail {
namespace {

at::Tensor rows_at(const at::Tensor& tensor, const std::vector<int64_t>& rows) {
  return tensor.index_select(0, at::tensor(rows, at::kLong).to(tensor.device()));
}

}  // namespace

std::optional<std::vector<int64_t>> real_results(const ActivePasses& passes, int64_t count) {
  const HeldBatch* batch = passes.newest_batch();
  const BatchInHand facts = batch != nullptr ? batch->facts : BatchInHand();
  if (batch != nullptr && facts.padding_rows == 0) return std::nullopt;
  const bool is_of_batch = batch != nullptr && count == facts.rows + facts.padding_rows;
  for (const Tally* tally : is_of_batch ? std::vector<const Tally*>() : passes.tallies()) {
    if (tally->own_rows() != count) continue;
    return tally->has_padding() ? std::optional(tally->own_real_rows()) : std::nullopt;
  }
  if (batch == nullptr) return std::nullopt;
  std::vector<int64_t> real(static_cast<size_t>(static_cast<double>(count) * facts.real_share()));
  std::iota(real.begin(), real.end(), 0);  // NOLINT(*-use-ranges): not before C++23.
  return real;
}

std::optional<std::vector<int64_t>> order_of_results(const ActivePasses& passes,
                                                     std::span<const int64_t> counts) {
  const HeldBatch* batch = passes.newest_batch();
  if (batch != nullptr && std::ranges::equal(batch->rows, counts)) return {};
  const auto tallies = passes.tallies();
  for (const Tally* tally : tallies) {
    // Inside a loop, only its own results can have been collected so far.
    if (batch != nullptr && (tally != tallies.front() || !batch->facts.is_last)) break;
    if (auto order = tally->data_order(counts); !order.empty()) return order;
  }
  return {};
}

void gather_for_metrics(Communicator& ranks, const ActivePasses& passes, const Leaves& leaves,
                        OneTimeWarning& about_lengths) {
  ranks.require_same(describe_call("gather_for_metrics()", leaves, FreeSizes::All),
                     "Pass tensors of the same dtypes and numbers of dims on all ranks.");
  const HeldBatch* batch = passes.newest_batch();
  for (at::Tensor* tensor : leaves.tensors) {
    at::Tensor own = at::atleast_1d(tensor->detach());
    if (tensor->dim() == 0) {
      if (batch != nullptr && batch->facts.rows == 0) own = own.slice(0, 0, 0);
    } else if (const auto real = real_results(passes, own.size(0))) {
      own = rows_at(own, *real);
    }
    const Gathered gathered = concatenate(ranks, own);
    if (gathered.is_padded) {
      about_lengths(
          "gather_for_metrics() was given rows of different lengths, and has filled them up with "
          "zeros. For another value, call pad_across_processes() first.");
    }
    const auto order = tensor->dim() == 0 ? std::nullopt : order_of_results(passes, gathered.rows);
    *tensor = order ? rows_at(gathered.whole, *order) : gathered.whole;
  }
}

}  // namespace accel::detail
