#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <thread>

#include "base/waiting.hpp"
#include "base/whereabouts.hpp"
#include "comm/watch/board.hpp"

namespace accel::detail {

/// Sees to it that no wait for another rank lasts for ever, and that one which fails says why. All
/// communicators of a job share one. Any thread may use it.
///
/// A thread of its own keeps this rank's report up to date, so a rank can be asked what it last did
/// while the program is stuck. Another ends the process where a failure cannot be thrown.
class Watch {
 public:
  explicit Watch(Seconds timeout);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  /// From now on it hears from the other ranks. A board that takes longer than `patience` to
  /// respond ends the process.
  void attach(std::unique_ptr<Board> board, int rank, int ranks, Seconds patience);
  /// Tells the others that this rank takes no more part. The process's exit does so too.
  void leave() noexcept;
  /// For when the transport is about to end, and with it the board of the watch that has one.
  static void leave_job() noexcept;

  [[nodiscard]] Seconds timeout() const { return timeout_; }
  /// Whether a wait has failed.
  [[nodiscard]] bool has_given_up() const { return has_given_up_; }

  /// This rank begins an operation. Then all ranks have arrived at it.
  void note(std::string_view operation);
  void note_meeting();

  /// Returns when `ready` does. Throws at the time-out, soon after one of the `awaited` ranks of
  /// the job has left, or when `cancelled` is set.
  void wait(const std::function<bool()>& ready, std::span<const int> awaited,
            const std::atomic<bool>* cancelled = nullptr);
  /// Runs a call that cannot be interrupted. If it outlasts the time-out, the process ends.
  void guard(const std::function<void()>& call);

 private:
  using Clock = std::chrono::steady_clock;
  struct Activity {
    std::string operation = "Accelerator()";
    Whereabouts place{};

    [[nodiscard]] std::string text() const { return operation + place.text(); }
  };

  [[nodiscard]] Report own_report();
  /// Does nothing without a board.
  void use_board(const std::function<void(Board&)>& work);
  /// The message, once an awaited rank has been gone for long enough.
  std::optional<std::string> find_departure(std::span<const int> awaited,
                                            std::optional<Clock::time_point>& noticed);
  std::string explain_expiry();
  void tend_board();
  void check_deadlines(Seconds elapsed);
  /// Calls `work` several times a second, with the time since the last call.
  static std::jthread repeat(std::function<void(Seconds)> work);

  Seconds timeout_;
  std::atomic<bool> has_given_up_ = false;
  std::atomic<int> long_waits_ = 0;

  std::mutex mutex_;  // Guards the next four.
  Activity last_;
  Activity last_meeting_;
  /// How long each guarded call has run.
  std::list<Seconds> guarded_;
  /// What the board has left before it counts as stuck, while it is in use.
  std::optional<Seconds> board_time_;

  std::mutex board_mutex_;  // Guards the next four.
  std::unique_ptr<Board> board_;
  std::vector<int> others_;
  Seconds patience_{};
  bool board_allows_threads_ = false;

  std::jthread timer_;
  std::jthread tender_;
};

}  // namespace accel::detail
