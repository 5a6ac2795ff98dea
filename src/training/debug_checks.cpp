#include "training/debug_checks.hpp"

#include "base/report.hpp"
#include "comm/watch/diagnosis.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// The ranks that have a name to give.
std::map<int, std::string> gather_names(Communicator& ranks, const Parameter* own) {
  std::map<int, std::string> names;
  const auto all = ranks.all_gather_bytes(own != nullptr ? own->name : "");
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (!all[rank].empty()) names[ranks.membership().job_ranks[rank]] = all[rank];
  }
  return names;
}

}  // namespace

void require_finite_gradients(DataParallel& engine) {
  const Parameter* first = nullptr;
  const Parameter* reduced = nullptr;
  int64_t earliest = std::numeric_limits<int64_t>::max();
  for (Parameter* parameter : engine.parameters()) {
    const int64_t time = std::exchange(parameter->spoiled_at, 0);
    if (time > 0 && time < earliest) std::tie(first, earliest) = std::pair(parameter, time);
    if (reduced == nullptr && !is_all_finite(parameter->weight.grad())) reduced = parameter;
  }
  Communicator& ranks = engine.gradient_ranks();
  ranks.require_same("the check for gradients that are not finite");
  if (const auto names = gather_names(ranks, first); !names.empty()) {
    fail(
        "backward gave {} a gradient that is not finite on {}. Each such rank's first was:\n{}Look "
        "at that rank's batch and loss, and at what comes after that weight in forward.",
        names.begin()->second,
        ranks.size() > 1 ? fmt::format("rank {}", names.begin()->first) : "this rank",
        lines_by_rank(names));
  }
  if (const auto names = gather_names(ranks, reduced); !names.empty()) {
    fail(
        "the gradient of {} is not finite, although backward's were. It overflowed when it was "
        "added up or compressed, or the program wrote it.",
        names.begin()->second);
  }
}

}  // namespace accel::detail
