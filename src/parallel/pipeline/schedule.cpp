#include "parallel/pipeline/schedule.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <set>

#include "base/integers.hpp"
#include "base/report.hpp"

namespace accel::detail {
namespace {

using Act = Action::Kind;

// The one on another stage whose result it needs.
std::optional<Action> source_of(const Action& work, int stages) {
  const int stage = work.stage + (work.kind == Act::Forward ? -1 : 1);
  if (work.kind == Act::WeightGradients || stage < 0 || stage >= stages) return std::nullopt;
  return Action{work.kind, stage, work.micro_batch};
}

Action send_after(const Action& work) {
  return {work.kind == Act::Forward ? Act::SendOutput : Act::SendGradient, work.stage,
          work.micro_batch};
}

Action receive_before(const Action& work) {
  return {work.kind == Act::Forward ? Act::ReceiveInput : Act::ReceiveGradient, work.stage,
          work.micro_batch};
}

Action receive_of(const Action& send) {
  const bool is_output = send.kind == Act::SendOutput;
  return {is_output ? Act::ReceiveInput : Act::ReceiveGradient, send.stage + (is_output ? 1 : -1),
          send.micro_batch};
}

// Some forwards, then a forward and a backward in turn. The schedules differ in how many. In
// the zero-bubble ones, rank r computes the weights' gradients r backwards late (Qi et al., 2023).
std::vector<Action> order_work(const PipelineShape& shape, int rank) {
  const int ranks = shape.ranks;
  const int laps = shape.stages_per_rank;
  // Interleaving takes micro-batches in groups of one per rank. Those that fill up the last group
  // are left out afterwards.
  const auto count = static_cast<int>(round_up(shape.micro_batches, ranks)) * laps;
  const auto nth = [&](Act kind, int index) {
    const int lap = index / ranks % laps;
    return Action{kind, ((kind == Act::Forward ? lap : laps - 1 - lap) * ranks) + rank,
                  (index / (ranks * laps) * ranks) + (index % ranks)};
  };
  int ahead = ranks - 1 - rank + ((laps - 1) * ranks);
  if (shape.order == PipelineSchedule::FThenB) ahead = count;
  if (shape.order == PipelineSchedule::Eager1F1B) ahead = 2 * (ranks - 1 - rank);
  if (shape.order == PipelineSchedule::VPP) ahead = (2 * (ranks - 1 - rank)) + ((laps - 1) * ranks);

  std::vector<Action> work;
  for (int index = 0; index < count + ahead + rank; ++index) {
    if (index < count) work.push_back(nth(Act::Forward, index));
    if (shape.trains && index >= ahead && index < count + ahead)
      work.push_back(nth(Act::Backward, index - ahead));
    if (shape.splits_backward() && index >= ahead + rank)
      work.push_back(nth(Act::WeightGradients, index - ahead - rank));
  }
  std::erase_if(work, [&](const Action& one) { return one.micro_batch >= shape.micro_batches; });
  return work;
}

// All ranks' work with its tick, if each piece takes one and starts as soon as it can.
std::vector<std::pair<int64_t, Action>> time_work(const PipelineShape& shape) {
  std::vector<std::deque<Action>> left;
  for (int rank = 0; rank < shape.ranks; ++rank) {
    const auto work = order_work(shape, rank);
    left.emplace_back(work.begin(), work.end());
  }
  std::vector<std::pair<int64_t, Action>> timed;
  std::set<Action> done;
  for (int64_t tick = 0; !std::ranges::all_of(left, &std::deque<Action>::empty); ++tick) {
    const size_t before = timed.size();
    for (auto& queue : left) {
      if (queue.empty()) continue;
      const auto source = source_of(queue.front(), shape.ranks * shape.stages_per_rank);
      if (source && !done.contains(*source)) continue;
      timed.emplace_back(tick, queue.front());
      queue.pop_front();
    }
    if (timed.size() == before) fail("this pipeline schedule would deadlock");
    for (const auto& entry : std::span(timed).subspan(before)) done.insert(entry.second);
  }
  return timed;
}

// Both ranks meet just before the result is needed. All transfers are in one order, so none can
// wait for a later one. Every other pair of neighbours goes first, so that pairs work at once.
Schedule with_meetings(const PipelineShape& shape) {
  const int stages = shape.ranks * shape.stages_per_rank;
  std::vector<std::tuple<int64_t, int, Action>> events;
  for (const auto& [tick, work] : time_work(shape)) {
    events.emplace_back(tick, 2, work);
    if (const auto source = source_of(work, stages))
      events.emplace_back(tick, std::min(source->stage, work.stage) % 2, send_after(*source));
  }
  std::ranges::sort(events);
  Schedule schedule(shape.ranks);
  for (const auto& [tick, turn, action] : events) {
    schedule[action.stage % shape.ranks].push_back(action);
    if (turn < 2) schedule[peer_of(action, shape.ranks)].push_back(receive_of(action));
  }
  return schedule;
}

// A result leaves at once, and is taken when it is needed, after all that left before it.
Schedule with_buffers(const PipelineShape& shape) {
  const int stages = shape.ranks * shape.stages_per_rank;
  Schedule schedule(shape.ranks);
  std::map<std::pair<int, int>, std::deque<Action>> under_way;
  std::set<Action> received;
  for (const auto& [tick, work] : time_work(shape)) {
    const int rank = work.stage % shape.ranks;
    const Action needed = receive_before(work);
    while (source_of(work, stages) && !received.contains(needed)) {
      auto& queue = under_way[{peer_of(needed, shape.ranks), rank}];
      received.insert(schedule[rank].emplace_back(queue.front()));
      queue.pop_front();
    }
    schedule[rank].push_back(work);
    if (work.kind == Act::WeightGradients) continue;
    const Action send = send_after(work);
    if (const Action receive = receive_of(send); receive.stage >= 0 && receive.stage < stages) {
      schedule[rank].push_back(send);
      under_way[{rank, peer_of(send, shape.ranks)}].push_back(receive);
    }
  }
  return schedule;
}

class Simulation {
 public:
  Simulation(const Schedule& schedule, const PipelineShape& shape, double backward_time)
      : schedule_(schedule), shape_(shape), backward_time_(backward_time), ranks_(shape.ranks) {}

  std::optional<double> run() {
    for (bool moved = true; std::exchange(moved, false);) {
      for (int rank = 0; rank < shape_.ranks; ++rank) {
        while (next(rank) != nullptr && advance(rank)) moved = true;
      }
    }
    for (int rank = 0; rank < shape_.ranks; ++rank) {
      if (next(rank) != nullptr) return std::nullopt;
    }
    return std::ranges::max(ranks_, {}, &Rank::clock).clock;
  }

 private:
  struct Rank {
    size_t place = 0;
    double clock = 0;
    /// By sender: the receive that each message is meant for, and when it left.
    std::map<int, std::deque<std::pair<Action, double>>> mail;
  };

  [[nodiscard]] const Action* next(int rank) const {
    return ranks_[rank].place < schedule_[rank].size() ? &schedule_[rank][ranks_[rank].place]
                                                       : nullptr;
  }

  bool advance(int rank) {
    const Action& action = *next(rank);
    const bool works = action.kind <= Act::Backward || action.kind == Act::WeightGradients;
    const bool sends = action.kind == Act::SendOutput || action.kind == Act::SendGradient;
    if (works ? !work(rank, action) : !transfer(rank, action, sends)) return false;
    done_.insert(action);
    ++ranks_[rank].place;
    return true;
  }

  bool work(int rank, const Action& action) {
    const bool is_forward = action.kind == Act::Forward;
    const bool has_source = source_of(action, shape_.ranks * shape_.stages_per_rank).has_value();
    if (has_source && !done_.contains(receive_before(action))) return false;
    const Act earlier = action.kind == Act::Backward ? Act::Forward : Act::Backward;
    if (!is_forward && !done_.contains({earlier, action.stage, action.micro_batch})) return false;
    ranks_[rank].clock += is_forward ? 1 : backward_time_ / (shape_.splits_backward() ? 2 : 1);
    return true;
  }

  bool transfer(int rank, const Action& action, bool sends) {
    const int peer = peer_of(action, shape_.ranks);
    double& clock = ranks_[rank].clock;
    if (!sends) {
      auto& mail = ranks_[rank].mail[peer];
      if (mail.empty() || mail.front().first != action) return false;
      clock = std::max(clock, mail.front().second);
      mail.pop_front();
      return true;
    }
    const Act maker = action.kind == Act::SendOutput ? Act::Forward : Act::Backward;
    if (!done_.contains({maker, action.stage, action.micro_batch})) return false;
    if (!shape_.buffers_sends) {
      if (next(peer) == nullptr || *next(peer) != receive_of(action)) return false;
      clock = std::max(clock, ranks_[peer].clock);
    }
    ranks_[peer].mail[rank].emplace_back(receive_of(action), clock);
    return true;
  }

  const Schedule& schedule_;
  const PipelineShape& shape_;
  double backward_time_;
  std::vector<Rank> ranks_;
  std::set<Action> done_;
};

}  // namespace

int peer_of(const Action& transfer, int ranks) {
  const bool is_later = transfer.kind == Act::SendOutput || transfer.kind == Act::ReceiveGradient;
  return (transfer.stage + (is_later ? 1 : ranks - 1)) % ranks;
}

Schedule plan_schedule(const PipelineShape& shape) {
  return shape.buffers_sends ? with_buffers(shape) : with_meetings(shape);
}

std::optional<double> simulate(const Schedule& schedule, const PipelineShape& shape,
                               double backward_time) {
  return Simulation(schedule, shape, backward_time).run();
}

std::vector<int64_t> balance_stages(std::span<const int64_t> costs, int64_t stages) {
  // Fills each run up to a limit, but leaves a layer for each of the rest.
  const auto cut_at = [&](int64_t limit) {
    std::vector<int64_t> begins{0};
    int64_t load = costs[0];
    for (int64_t layer = 1; layer < std::ssize(costs); ++layer) {
      const bool is_needed = std::ssize(costs) - layer <= stages - std::ssize(begins);
      if (is_needed || load + costs[layer] > limit) {
        begins.push_back(layer);
        load = 0;
      }
      load += costs[layer];
    }
    return begins;
  };
  Range limits{std::ranges::max(costs), std::reduce(costs.begin(), costs.end())};
  while (limits.size() > 0) {
    const int64_t middle = std::midpoint(limits.begin, limits.end);
    limits = std::ssize(cut_at(middle)) > stages ? Range{middle + 1, limits.end}
                                                 : Range{limits.begin, middle};
  }
  return cut_at(limits.begin);
}

}  // namespace accel::detail
