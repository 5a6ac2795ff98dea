#include "training/debug_checks.hpp"

#include "base/report.hpp"
#include "comm/watch/diagnosis.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// When backward first made a weight's gradient not finite, on one clock for all weights, or else 0.
struct BadGradient final : Weight::Attachment {
  explicit BadGradient(const Weight& /*weight*/) {}
  void on_gradient_dropped() override { time = 0; }
  int64_t time = 0;
};

// The ranks that have a name to give.
std::map<int, std::string> gather_names(Communicator& ranks, const Weight* own) {
  std::map<int, std::string> names;
  const auto all = ranks.all_gather_bytes(own != nullptr ? own->name() : "");
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (!all[rank].empty()) names[ranks.membership().job_ranks[rank]] = all[rank];
  }
  return names;
}

}  // namespace

void watch_for_bad_gradients(WeightStore& store) {
  store.on_gradient([](Weight& weight) {
    static std::atomic<int64_t> clock = 0;
    int64_t& time = weight.attachment<BadGradient>().time;
    if (time == 0 && !is_all_finite(weight.tensor().grad())) time = ++clock;
  });
}

void require_finite_gradients(WeightStore& store, Communicator& ranks) {
  const Weight* first = nullptr;
  const Weight* reduced = nullptr;
  int64_t earliest = std::numeric_limits<int64_t>::max();
  for (Weight* weight : store.all()) {
    const int64_t time = std::exchange(weight->attachment<BadGradient>().time, 0);
    if (time > 0 && time < earliest) std::tie(first, earliest) = std::pair(weight, time);
    if (reduced == nullptr && !is_all_finite(weight->local().grad())) reduced = weight;
  }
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
