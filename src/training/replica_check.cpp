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

int64_t sum_of_versions(DataParallel& engine) {
  int64_t sum = 0;
  for (const Parameter* parameter : engine.parameters()) sum += version(parameter->original);
  return sum;
}

struct WeightCopy {
  const Parameter* parameter;
  at::Tensor values;
};

void compare_copies(Communicator& ranks, std::string_view call,
                    const std::vector<WeightCopy>& copies, bool is_exact, TableRows rows) {
  if (ranks.size() == 1) return;
  ranks.require_same(fmt::format("{}, comparing {} weights", call, copies.size()));
  std::vector<at::Tensor> values;
  values.reserve(copies.size());
  for (const auto& [parameter, own] : copies) {
    const bool is_partial = rows == TableRows::InGradient && parameter->may_be_sparse;
    values.push_back(is_partial ? rows_listed_in(parameter->weight.grad(), own) : own);
  }
  for (const size_t index : find_unequal(ranks, values)) {
    const auto& [parameter, own] = copies[index];
    if (const auto rank = find_rank_apart(ranks, own, is_exact ? 0 : 64)) {
      fail(
          "the weight {} differs between rank {} and rank {}. Each rank has written its own values "
          "to it: with random numbers of its own, by an Embedding with max_norm, or by "
          "changing its gradient or optimizer on some ranks only. Make the same change on all "
          "ranks, from the same data, and draw for it inside accelerator.shared_random().",
          parameter->name, ranks.membership().job_ranks[0], *rank);
    }
    copy_from_rank(ranks, 0, {own});
  }
}

}  // namespace

void require_identical_replicas(DataParallel& engine, std::string_view call, bool is_exact,
                                TableRows rows) {
  const Job& job = engine.job();
  if (job.world->size() == 1 || engine.is_local()) return;
  std::vector<WeightCopy> whole;
  std::vector<WeightCopy> shards;
  std::vector<WeightCopy> uncut;
  for (const Parameter* parameter : engine.parameters()) {
    const auto& sharded = parameter->sharded;
    const bool is_shard = sharded && !sharded->stays_whole();
    const WeightCopy copy{parameter, untracked(is_shard ? parameter->weight : parameter->original)};
    (is_shard ? shards : whole).push_back(copy);
    const auto placement = engine.placement_of(parameter->original);
    if (!placement || !placement->cut_dim) uncut.push_back(copy);
  }
  compare_copies(engine.ranks(), call, whole, is_exact, rows);
  if (job.replicate_ranks)
    compare_copies(*job.replicate_ranks, call, shards, is_exact, TableRows::All);
  if (engine.model_parallel() != nullptr)
    compare_copies(*job.tensor_ranks, call, uncut, is_exact, rows);
}

// The comparison precedes the update, since an update that ranks divide hides a difference.
void ReplicaCheck::before_update(DataParallel& engine, bool is_debug) {
  Communicator& ranks = engine.world();
  if (ranks.size() == 1 || engine.is_local()) return;
  // A loop that edits weights in every step, as for a moving average, is checked ever more rarely.
  const bool has_edits =
      std::ranges::max(ranks.all_gather_number(sum_of_versions(engine) != versions_ ? 1 : 0)) > 0;
  const bool checks_edits = has_edits && is_due(++edited_updates_);
  if (is_due(++updates_) || checks_edits || is_debug)
    require_identical_replicas(engine, "optimizer.step()", is_debug,
                               checks_edits || is_debug ? TableRows::All : TableRows::InGradient);
}

void ReplicaCheck::after_update(DataParallel& engine, bool is_debug) {
  if (engine.world().size() == 1) return;
  if (is_debug) require_identical_replicas(engine, "optimizer.step()", /*is_exact=*/true);
  versions_ = sum_of_versions(engine);
}

}  // namespace accel::detail
