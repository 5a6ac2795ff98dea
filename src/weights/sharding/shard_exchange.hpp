#pragma once

#include <array>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <span>

#include "comm/background_queue.hpp"
#include "comm/communicator.hpp"

namespace accel::detail {

/// Makes a shard group's ranks gather and reduce in the same order, whatever code each runs.
///
/// Weights are gathered on use, so ranks may need different ones. In each round, every rank posts
/// its requests, and all ranks serve all of them. A rank that has finished backward, or waits in
/// another collective, keeps joining rounds. So a rank may branch, skip backward, or evaluate
/// alone.
class ShardExchange {
 public:
  struct Handlers {
    std::function<void(int64_t unit)> gather;
    std::function<void(std::span<const int64_t> weights)> reduce;
  };

  /// Collective. With `overlap`, transfers run in the background.
  ShardExchange(std::shared_ptr<Communicator> ranks, c10::Device device, bool overlap,
                Handlers handlers);

  /// Use it only right after `wait_at_collective`.
  [[nodiscard]] Communicator& ranks() const { return *ranks_; }
  /// Hold it around every call.
  [[nodiscard]] std::recursive_mutex& mutex() { return mutex_; }

  static constexpr int64_t none = -1;
  /// Gathers unit `now` and prefetches `next`. Either may be `none`.
  void request_units(int64_t now, int64_t next);
  void request_reduction(std::vector<int64_t> weights);

  /// Serves requests until no rank has any, then waits for running transfers.
  void wait_after_backward();
  /// Serves requests until all ranks are at a collective, then waits for running transfers.
  void wait_at_collective();

  /// For handlers. `work` must own what it uses.
  std::shared_future<void> transfer(std::function<void(Communicator&)> work);

 private:
  enum class State : std::uint8_t { AtCollective, AfterBackward, Asking };
  struct Request {
    int32_t now = none;
    int32_t next = none;
    /// Bit i of `weights` stands for weight `first_weight + i`.
    int32_t first_weight = 0;
    State state = State::Asking;
    std::array<uint8_t, 43> weights{};
  };

  /// Returns the highest `State` of any rank.
  State join_round(Request own);
  void finish_transfers(size_t leave);

  std::shared_ptr<Communicator> ranks_;
  Handlers handlers_;
  std::recursive_mutex mutex_;
  std::deque<std::shared_future<void>> transfers_;
  std::unique_ptr<BackgroundQueue> background_;
};

}  // namespace accel::detail
