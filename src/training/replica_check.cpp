#include "training/replica_check.hpp"

#include <ATen/Functions.h>

#include <bit>

#include "base/report.hpp"
#include "comm/comparison.hpp"
#include "comm/operations.hpp"
#include "parallel/data/sparse_gradients.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// A comparison reads all weights once, which takes less time than any step.
constexpr int64_t most_updates_between_checks = 256;

bool is_due(int64_t count) {
  return std::has_single_bit(static_cast<uint64_t>(count)) ||
         count % most_updates_between_checks == 0;
}

uint64_t sum_of_versions(WeightStore& store) {
  uint64_t sum = 0;
  for (const Weight* weight : store.all()) sum += weight->edition();
  return sum;
}

struct WeightCopy {
  const Weight* weight;
  at::Tensor values;
};

void compare_copies(Communicator& ranks, std::string_view call,
                    const std::vector<WeightCopy>& copies, bool is_exact, TableRows rows) {
  if (ranks.size() == 1) return;
  ranks.require_same(fmt::format("{}, comparing {} weights", call, copies.size()));
  std::vector<at::Tensor> values;
  values.reserve(copies.size());
  for (const auto& [weight, own] : copies) {
    const bool is_partial = rows == TableRows::InGradient && weight->is_sparse_table();
    values.push_back(is_partial ? rows_listed_in(weight->local().grad(), own) : own);
  }
  for (const size_t index : find_unequal(ranks, values)) {
    const auto& [weight, own] = copies[index];
    if (const auto rank = find_rank_apart(ranks, own, is_exact ? 0 : 64)) {
      fail(
          "the weight {} differs between rank {} and rank {}. Each rank has written its own values "
          "to it: with random numbers of its own, by an Embedding with max_norm, or by "
          "changing its gradient or optimizer on some ranks only. Make the same change on all "
          "ranks, from the same data, and draw for it inside accelerator.shared_random().",
          weight->name(), ranks.membership().job_ranks[0], *rank);
    }
    copy_from_rank(ranks, 0, {own});
  }
}

}  // namespace

void require_identical_replicas(WeightStore& store, std::string_view call, bool is_exact,
                                TableRows rows) {
  const Groups& groups = store.job().groups;
  if (store.job().world->size() == 1) return;
  std::vector<WeightCopy> slices;
  std::vector<WeightCopy> shards;
  std::vector<WeightCopy> uncut;
  for (const Weight* weight : store.all()) {
    if (weight->is_quantized()) continue;
    ShardedWeight* sharded = weight->is_summoned() ? nullptr : weight->sharded();
    const bool is_shard = sharded != nullptr && !sharded->stays_whole();
    const WeightCopy copy{weight, untracked(is_shard ? sharded->current() : weight->tensor())};
    (is_shard ? shards : slices).push_back(copy);
    if (!weight->layout().cut) uncut.push_back(copy);
  }
  compare_copies(*groups.gradient, call, slices, is_exact, rows);
  if (groups.replicate) compare_copies(*groups.replicate, call, shards, is_exact, TableRows::All);
  compare_copies(*groups.tensor, call, uncut, is_exact, rows);
  compare_copies(*groups.context, call, slices, is_exact, rows);
  compare_copies(*groups.context, call, shards, is_exact, TableRows::All);
}

bool ReplicaCheck::has_edits(WeightStore& store) const {
  return sum_of_versions(store) != versions_;
}

// The comparison precedes the update, since an update that the ranks share out hides a difference.
void ReplicaCheck::before_update(WeightStore& store, bool any_rank_has_edits, bool is_debug) {
  if (store.job().world->size() == 1) return;
  // A loop that edits weights in every step, as for a moving average, is checked ever more rarely.
  const bool checks_edits = any_rank_has_edits && is_due(++edited_updates_);
  if (is_due(++updates_) || checks_edits || is_debug)
    require_identical_replicas(store, "optimizer.step()", is_debug,
                               checks_edits || is_debug ? TableRows::All : TableRows::InGradient);
}

void ReplicaCheck::after_update(WeightStore& store, bool is_debug) {
  if (store.job().world->size() == 1) return;
  if (is_debug) require_identical_replicas(store, "optimizer.step()", /*is_exact=*/true);
  versions_ = sum_of_versions(store);
}

}  // namespace accel::detail
