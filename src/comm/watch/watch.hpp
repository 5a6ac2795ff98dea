#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <thread>

#include "base/waiting.hpp"
#include "base/whereabouts.hpp"
#include "comm/watch/board.hpp"

namespace accel::detail {

/// The watchdog: it gives every wait for another rank a deadline, and says why one failed. All
/// communicators of a job share one. Any thread may use it.
///
/// One background thread reports what this rank last did, even while the program is stuck. Another
/// ends the process where a failure cannot be thrown.
class Watch {
 public:
  explicit Watch(Seconds timeout);
  ~Watch();

  /// Starts exchanging reports with the other ranks. If a call to `board` blocks for longer than
  /// `patience`, the process ends.
  void attach(std::unique_ptr<Board> board, int rank, int ranks, Seconds patience);
  /// Tells the others that this rank takes no more part. The process's exit does so too.
  void leave() noexcept;
  /// Calls `leave` on the watch that has a board, before the transport under that board shuts down.
  static void leave_job() noexcept;

  [[nodiscard]] Seconds timeout() const { return timeout_; }
  /// Whether a wait has failed.
  [[nodiscard]] bool has_given_up() const { return has_given_up_; }

  /// Records that this rank begins an operation.
  void note(std::string_view operation);
  /// Records that all ranks have arrived at the operation noted last.
  void note_meeting();

  /// Polls until `ready` is true. Throws `RankLost` at the time-out, or soon after one of the
  /// `awaited` ranks of the job has left. Throws `Error` when `cancelled` is set.
  void wait(const std::function<bool()>& ready, std::span<const int> awaited,
            const std::atomic<bool>* cancelled = nullptr);
  /// Runs a call that cannot be interrupted. If it outlasts the time-out, the process ends.
  void guard(const std::function<void()>& call);
  /// Prints the message and ends the process, for an error that the program must not catch.
  [[noreturn]] static void end_process(std::string_view message);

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
  /// Returns the error message once an awaited rank has been gone for a few seconds.
  std::optional<std::string> find_departure(std::span<const int> awaited,
                                            std::optional<Clock::time_point>& noticed);
  std::string diagnose_timeout();
  void poll_board();
  void check_deadlines();

  Seconds timeout_;
  std::atomic<bool> has_given_up_ = false;
  std::atomic<int> long_waits_ = 0;

  std::mutex mutex_;  // Guards the next four.
  Activity last_;
  Activity last_meeting_;
  /// How long each guarded call has run.
  std::list<Seconds> guarded_;
  /// While the board is in use, the time that is left before it counts as stuck.
  std::optional<Seconds> board_time_;

  std::mutex board_mutex_;  // Guards the next four.
  std::unique_ptr<Board> board_;
  std::vector<int> others_;
  Seconds patience_{};
  bool board_allows_threads_ = false;

  std::jthread timer_;
  std::jthread poller_;
};

}  // namespace accel::detail
