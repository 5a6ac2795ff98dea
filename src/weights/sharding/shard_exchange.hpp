#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>

#include "comm/communicator.hpp"
#include "weights/sharding/transfer_history.hpp"
#include "weights/sharding/transfer_queue.hpp"

namespace accel::detail {

/// Makes a shard group's ranks gather and reduce in the same order, whatever code each runs.
///
/// Weights are gathered on use, so ranks may need different ones. In each *round*, every rank posts
/// its requests, and all ranks serve all of them. A rank that has finished backward, or waits in
/// another collective, keeps joining rounds. So a rank may branch, skip backward, or evaluate
/// alone.
///
/// A round blocks, and most steps repeat the last one. So when all ranks predict the same
/// transfers, one round makes those their *schedule*, and each rank starts them as it comes to need
/// them. A rank that needs something else first runs the rest of the schedule, and only then joins
/// a round. So a wrong prediction costs time, not correctness.
class ShardExchange {
 public:
  /// What the transfers work on. All ranks get the same calls in the same order, except for `hold`.
  struct Handlers {
    std::function<void(int64_t unit)> gather;
    /// Returns whether this rank had a gradient for each of the weights.
    std::function<bool(std::span<const int64_t> weights, bool is_scheduled)> reduce;
    /// Follows a schedule's reductions. If `some_lacked` a gradient, it is collective, and must
    /// undo those for which no rank had one.
    std::function<void(bool some_lacked)> check_reductions;
    /// No rank of the group has a request left, and all transfers have finished.
    std::function<void()> on_rest;
    /// Keeps alive what the transfer needs. Returns null if that is gone, or cannot be scheduled.
    std::function<std::shared_ptr<void>(const Transfer&)> hold;
  };

  ShardExchange(std::shared_ptr<Communicator> ranks, TransferQueue& queue, Handlers handlers)
      : ranks_(std::move(ranks)), queue_(queue), handlers_(std::move(handlers)) {}

  /// Use it only right after `meet`.
  [[nodiscard]] Communicator& ranks() const { return *ranks_; }
  /// Hold it around every call.
  [[nodiscard]] std::recursive_mutex& mutex() { return mutex_; }

  void set_part(StepPart part) { part_ = part; }

  static constexpr int64_t none = Transfer::none;
  /// Gathers unit `now`, and prefetches `next` unless the schedule has something else first. Either
  /// may be `none`.
  void request_units(int64_t now, int64_t next);
  void request_reduction(std::vector<int64_t> weights);

  /// Serves requests until no rank has any, then waits for running transfers.
  void wait_after_backward();
  /// Serves requests until all ranks are at a collective, then waits for running transfers. Returns
  /// the sum of the ranks' votes.
  Vote meet(Vote own);

 private:
  struct Request {
    Transfer needed;
    Transfer prefetched{};
  };
  struct Schedule {
    std::vector<Transfer> transfers{};
    std::vector<std::shared_ptr<void>> held{};
    size_t done = 0;
  };

  void ask(const Request& own);
  /// Returns false if the schedule lacks what is needed.
  bool follow_schedule(const Request& own);
  void run_schedule_up_to(size_t end);
  void finish_schedule();
  [[nodiscard]] Schedule predict() const;
  /// `predicted` becomes the schedule if all ranks cast the same vote for it.
  Vote join_round(Vote own, const Request& request, const Schedule& predicted);
  void serve(const std::vector<Request>& requests) const;

  std::shared_ptr<Communicator> ranks_;
  TransferQueue& queue_;
  Handlers handlers_;
  std::recursive_mutex mutex_;
  TransferHistory history_;
  StepPart part_ = StepPart::Forward;
  Schedule schedule_;
  /// Since the last round, a scheduled reduction has found no gradient for a weight on this rank.
  bool has_lacked_gradient_ = false;
};

}  // namespace accel::detail
