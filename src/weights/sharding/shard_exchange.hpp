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

/// Gets the ranks of a shard group to move the same data in the same order, whatever each runs.
///
/// Gathers follow the operations that a model happens to call, so ranks may want different things.
/// They meet in rounds. Each posts what it wants, and then all do everything that anyone asked for.
/// A rank that has finished backward, or waits in another collective, keeps joining rounds. So one
/// may take another branch, skip backward, or evaluate alone.
class ShardExchange {
 public:
  struct Handlers {
    std::function<void(int64_t unit)> gather;
    std::function<void(std::span<const int64_t> weights)> reduce;
  };

  /// Collective. With `overlap`, data moves beside the computation.
  ShardExchange(std::shared_ptr<Communicator> ranks, c10::Device device, bool overlap,
                Handlers handlers);

  /// For direct use only right after `wait_at_collective`.
  [[nodiscard]] Communicator& ranks() const { return *ranks_; }
  /// To be held around every call.
  [[nodiscard]] std::recursive_mutex& mutex() { return mutex_; }

  static constexpr int64_t none = -1;
  /// Either may be `none`.
  void request_units(int64_t now, int64_t next);
  void request_reduction(std::vector<int64_t> weights);

  /// Return when no rank wants anything, or all have come to a collective, and no data is moving.
  void wait_after_backward();
  void wait_at_collective();

  /// For handlers. `work` must own what it uses.
  std::shared_future<void> transfer(std::function<void(Communicator&)> work);

 private:
  enum class State : std::uint8_t { AtCollective, AfterBackward, Asking };
  struct Request {
    int32_t now = none;
    int32_t next = none;
    /// Bit i of `weights` stands for the weight numbered `first_weight + i`.
    int32_t first_weight = 0;
    State state = State::Asking;
    std::array<uint8_t, 43> weights{};
  };

  /// Returns the busiest of the ranks' states.
  State join_round(Request own);
  void finish_transfers(size_t leave);

  std::shared_ptr<Communicator> ranks_;
  Handlers handlers_;
  std::recursive_mutex mutex_;
  std::deque<std::shared_future<void>> transfers_;
  std::unique_ptr<BackgroundQueue> background_;
};

}  // namespace accel::detail
