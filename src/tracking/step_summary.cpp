#include "tracking/step_summary.hpp"

#include <ATen/ops/from_blob.h>
#include <fmt/format.h>

#include <numeric>

#include "base/waiting.hpp"

namespace accel {
namespace {

// A rank that is early spends the difference waiting, so whole steps take equally long.
double work_of(const StepTimes& times) { return times.data + times.compute + times.optimizer; }

std::optional<int> find_straggler(std::span<const StepTimes> ranks) {
  std::vector<double> work(ranks.size());
  std::ranges::transform(ranks, work.begin(), work_of);
  const auto slowest = static_cast<int>(std::ranges::max_element(work) - work.begin());
  std::ranges::sort(work);
  const double median = work[(work.size() - 1) / 2];
  return work.back() > 1.1 * median ? std::optional(slowest) : std::nullopt;
}

}  // namespace

void detail::StepClock::skip_setup(int64_t steps) {
  if (steps != steps_) return;
  since_ = std::chrono::steady_clock::now();
  times_ = phase_times();
}

StepSummary detail::StepClock::summarize(Communicator& ranks, int64_t steps) {
  // First, so that the wait for a rank that is still in its last step counts.
  ranks.require_same("step_summary()");
  StepSummary summary{.steps = steps - steps_};
  const auto count = static_cast<double>(std::max<int64_t>(summary.steps, 1));
  PhaseTimes spent = phase_times();
  std::ranges::transform(spent, times_, spent.begin(),
                         [&](double now, double then) { return (now - then) / count; });
  const double total = Seconds(std::chrono::steady_clock::now() - since_).count() / count;
  const auto [data, communication, optimizer, checkpoints] = spent;
  StepTimes own{.data = data,
                .compute = std::max(0.0, total - std::reduce(spent.begin(), spent.end())),
                .communication = communication,
                .optimizer = optimizer,
                .checkpoints = checkpoints};
  summary.ranks.resize(ranks.size());
  constexpr int64_t bytes = sizeof own;
  ranks.all_gather(at::from_blob(summary.ranks.data(), {bytes * ranks.size()}, at::kByte),
                   at::from_blob(&own, {bytes}, at::kByte));
  summary.straggler = find_straggler(summary.ranks);
  steps_ = steps;
  skip_setup(steps);
  return summary;
}

std::ostream& operator<<(std::ostream& stream, const StepSummary& summary) {
  std::string text = summary.steps > 0 ? fmt::format("ms per step, over {} steps:", summary.steps)
                                       : "ms in all, without a step:";
  constexpr std::string_view columns = "\n{:>5}{:>10}{:>10}{:>15}{:>11}{:>13}";
  text +=
      fmt::format(columns, "rank", "data", "compute", "communication", "optimizer", "checkpoints");
  const auto ms = [](double seconds) { return fmt::format("{:.2f}", seconds * 1000); };
  for (int rank = 0; rank < std::ssize(summary.ranks); ++rank) {
    const StepTimes& times = summary.ranks[rank];
    text += fmt::format(columns, rank, ms(times.data), ms(times.compute), ms(times.communication),
                        ms(times.optimizer), ms(times.checkpoints));
    if (rank == summary.straggler) text += "  straggler";
  }
  return stream << text;
}

}  // namespace accel
