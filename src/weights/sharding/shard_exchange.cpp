#include "weights/sharding/shard_exchange.hpp"

#include <accel/detail/codec.hpp>

#include <algorithm>
#include <set>

#include "torch_internals/interception.hpp"

namespace accel::detail {
namespace {

// For `Vote::shard_flags`.
constexpr uint16_t is_asking = 1;
constexpr uint16_t is_after_backward = 2;
constexpr uint16_t has_lacked = 4;

// The exchange's own tensor operations must be neither rewritten nor recorded.
struct Unseen {
  WithoutInterceptors no_interceptors;
  at::NoGradGuard no_gradients;
};

}  // namespace

void ShardExchange::request_units(int64_t now, int64_t next) {
  if (ranks_->size() > 1) {
    ranks_->watch().note(
        "the gathering of sharded weights (a rank sends its shards only while it is inside a call "
        "of accel's, so wait with wait_for_everyone() and not with MPI_Barrier or the like)");
  }
  ask({.needed = {.unit = now}, .prefetched = {.unit = next}});
}

void ShardExchange::request_reduction(std::vector<int64_t> weights) {
  if (weights.empty()) return;
  std::ranges::sort(weights);
  weights.erase(std::ranges::unique(weights).begin(), weights.end());
  ask({.needed = {.weights = std::move(weights)}});
}

void ShardExchange::ask(const Request& own) {
  const Unseen unseen;
  const bool begins_segment = !history_.is_in(part_);
  if (begins_segment) history_.begin(part_, own.needed);
  for (const Transfer& transfer : {own.needed, own.prefetched}) {
    if (transfer != Transfer()) history_.note(transfer);
  }
  if (!begins_segment && follow_schedule(own)) return;
  finish_schedule();
  Schedule predicted = begins_segment ? predict() : Schedule();
  if (own.needed == Transfer()) predicted = {};
  join_round({.shard_flags = is_asking, .operation = fingerprint_of({own.needed, own.prefetched})},
             own, predicted);
  follow_schedule(own);
}

bool ShardExchange::follow_schedule(const Request& own) {
  const std::vector<Transfer>& transfers = schedule_.transfers;
  if (transfers.empty()) return false;
  if (own.needed != Transfer()) {
    const auto rest = std::span(transfers).subspan(schedule_.done);
    const auto found = std::ranges::find(rest, own.needed);
    if (found == rest.end()) return false;
    run_schedule_up_to(schedule_.done + (found - rest.begin()) + 1);
  }
  if (schedule_.done < transfers.size() && transfers[schedule_.done] == own.prefetched)
    run_schedule_up_to(schedule_.done + 1);
  return true;
}

void ShardExchange::run_schedule_up_to(size_t end) {
  while (schedule_.done < end) {
    const Transfer& transfer = schedule_.transfers[schedule_.done++];
    if (transfer.unit != none) {
      handlers_.gather(transfer.unit);
    } else if (!handlers_.reduce(transfer.weights, /*is_scheduled=*/true)) {
      has_lacked_gradient_ = true;
    }
  }
  if (schedule_.done == schedule_.transfers.size()) schedule_.held.clear();
}

void ShardExchange::finish_schedule() {
  run_schedule_up_to(schedule_.transfers.size());
  schedule_ = {};
}

ShardExchange::Schedule ShardExchange::predict() const {
  if (ranks_->size() == 1) return {};
  Schedule predicted{.transfers = history_.predict()};
  for (const Transfer& transfer : predicted.transfers) {
    if (!predicted.held.emplace_back(handlers_.hold(transfer))) return {};
  }
  return predicted;
}

void ShardExchange::wait_after_backward() {
  const Unseen unseen;
  history_.end();
  finish_schedule();
  while ((join_round({.shard_flags = is_after_backward}, {}, {}).shard_flags & is_asking) != 0) {
  }
}

Vote ShardExchange::meet(Vote own) {
  const Unseen unseen;
  history_.end();
  if (own.next != StepPart::Unknown) history_.begin(own.next, {});
  finish_schedule();
  const Schedule predicted = predict();
  for (;;) {
    const Vote all = join_round(own, {}, predicted);
    if ((all.shard_flags & (is_asking | is_after_backward)) == 0) return all;
  }
}

Vote ShardExchange::join_round(Vote own, const Request& request, const Schedule& predicted) {
  own.order = fingerprint_of(predicted.transfers);
  if (std::exchange(has_lacked_gradient_, false)) own.shard_flags |= has_lacked;
  const Vote all = ranks_->tally(own);
  handlers_.check_reductions((all.shard_flags & has_lacked) != 0);
  const bool is_unanimous = all.operation != Vote::differs;
  if (is_unanimous && all.order != Vote::differs && !predicted.transfers.empty()) {
    schedule_ = predicted;
  } else if ((all.shard_flags & is_asking) != 0) {
    std::vector requests{request};
    if (!is_unanimous) {
      requests.clear();
      for (const std::string& bytes : ranks_->all_gather_bytes(encode(request)))
        requests.push_back(decode<Request>(bytes));
    }
    serve(requests);
  }
  if ((all.shard_flags & is_asking) == 0) {
    queue_.finish_all();
    handlers_.on_rest();
  }
  return all;
}

void ShardExchange::serve(const std::vector<Request>& requests) const {
  // What a rank is waiting for goes first.
  std::set<int64_t> gathered{none};
  for (const auto wish : {&Request::needed, &Request::prefetched}) {
    for (const Request& request : requests) {
      if (gathered.insert((request.*wish).unit).second) handlers_.gather((request.*wish).unit);
    }
  }
  std::set<int64_t> weights;
  for (const Request& request : requests)
    weights.insert(request.needed.weights.begin(), request.needed.weights.end());
  if (!weights.empty())
    handlers_.reduce(std::vector(weights.begin(), weights.end()), /*is_scheduled=*/false);
}

}  // namespace accel::detail
