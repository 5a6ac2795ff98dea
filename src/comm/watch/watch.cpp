#include "comm/watch/watch.hpp"

#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <cstdlib>

#include "base/report.hpp"
#include "comm/watch/diagnosis.hpp"

namespace accel::detail {
namespace {

constexpr Seconds tick{0.1};
// A rank that has left is given this long to print why and exit, so that its message comes first.
// What it sent before it left also arrives in that time.
constexpr Seconds exit_grace{3};
constexpr Seconds time_to_answer{2};

std::atomic<Watch*> attached_watch = nullptr;
// A child of fork() has the exit handler and the destructors, but is no rank.
pid_t watching_process = 0;

// Calls `work` once per tick, on a thread of its own.
std::jthread repeat(std::function<void()> work) {
  return std::jthread([work = std::move(work)](const std::stop_token& stop) {
    sigset_t all;  // The program's signals are for its own threads.
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    while (!never.wait_for(lock, stop, tick, [&] { return stop.stop_requested(); })) work();
  });
}

}  // namespace

Watch::Watch(Seconds timeout) : timeout_(timeout), timer_(repeat([this] { check_deadlines(); })) {}

Watch::~Watch() { leave(); }

void Watch::end_process(std::string_view message) {
  std::fputs((labelled(message) + '\n').c_str(), stderr);
  if (ftrylockfile(stdout) == 0) std::fflush(stdout);
  std::_Exit(1);
}

void Watch::attach(std::unique_ptr<Board> board, int rank, int ranks, Seconds patience) {
  const std::scoped_lock lock(board_mutex_);
  board_ = std::move(board);
  board_allows_threads_ = board_->allows_threads();
  patience_ = patience;
  for (int other = 0; other < ranks; ++other) {
    if (other != rank) others_.push_back(other);
  }
  if (board_allows_threads_) poller_ = repeat([this] { poll_board(); });
  attached_watch = this;
  // Handlers run in reverse order, so this one comes before the transport's.
  if (std::exchange(watching_process, getpid()) == 0) std::atexit(leave_job);
}

void Watch::leave_job() noexcept {
  if (Watch* watch = attached_watch) watch->leave();
}

void Watch::leave() noexcept try {
  if (getpid() != watching_process) return;
  Watch* self = this;
  attached_watch.compare_exchange_strong(self, nullptr);
  poller_ = {};
  Report report = own_report();
  if (report.state != Report::State::GaveUp) {
    report.state = std::uncaught_exceptions() > 0 ? Report::State::Threw : Report::State::Left;
  }
  use_board([&](Board& board) {
    const auto last_use = c10::make_scope_exit([&] { board_.reset(); });
    board.leave(report);
  });
} catch (const std::exception&) {  // NOLINT(*-empty-catch): then no rank is left to tell.
}

void Watch::note(std::string_view operation) {
  const std::scoped_lock lock(mutex_);
  last_.operation = operation;
  last_.place = Whereabouts::now();
}

void Watch::note_meeting() {
  const std::scoped_lock lock(mutex_);
  last_meeting_ = last_;
}

Report Watch::own_report() {
  using enum Report::State;
  const std::scoped_lock lock(mutex_);
  if (has_given_up_) return {.state = GaveUp, .text = last_.text()};
  return {.state = long_waits_ > 0 || !guarded_.empty() ? Waiting : Working, .text = last_.text()};
}

void Watch::use_board(const std::function<void(Board&)>& work) {
  const std::scoped_lock lock(board_mutex_);
  if (!board_) return;
  const auto set_time = [&](std::optional<Seconds> time) {
    const std::scoped_lock own(mutex_);
    board_time_ = time;
  };
  set_time(patience_);
  const auto responded = c10::make_scope_exit([&] { set_time(std::nullopt); });
  work(*board_);
}

// The program may be waiting for a GPU that waits for the lost rank, and would never throw.
void Watch::poll_board() try {
  use_board([&](Board& board) {
    board.poll(own_report());
    for (const auto& [rank, report] : board.departures()) {
      if (report.state == Report::State::Lost) end_process(explain_departure(rank, report, {}));
    }
  });
} catch (const Error& error) {
  end_process(without_label(error.what()));
}

// Counting ticks leaves out the time for which the whole job was suspended.
void Watch::check_deadlines() {
  std::unique_lock lock(mutex_);
  if (board_time_) *board_time_ -= tick;
  if (board_time_ && *board_time_ < Seconds(0)) {
    end_process("rank 0 has died, or its host cannot be reached. This rank last did " +
                last_.text());
  }
  bool is_overdue = false;
  for (Seconds& time : guarded_) is_overdue = (time += tick) > timeout_ || is_overdue;
  lock.unlock();
  if (!is_overdue) return;
  if (const std::scoped_lock board_lock(board_mutex_); !board_allows_threads_) {
    end_process(explain_timeout(timeout_, {.waiting_in = own_report().text}));
  }
  end_process(diagnose_timeout());
}

void Watch::guard(const std::function<void()>& call) {
  std::unique_lock lock(mutex_);
  const auto entry = guarded_.emplace(guarded_.end(), 0);
  lock.unlock();
  const auto returned = c10::make_scope_exit([&] {
    lock.lock();
    guarded_.erase(entry);
  });
  call();
}

std::optional<std::string> Watch::find_departure(std::span<const int> awaited,
                                                 std::optional<Clock::time_point>& noticed) {
  Reports gone;
  use_board([&](Board& board) {
    if (!board_allows_threads_) board.poll(own_report());
    gone = board.departures();
  });
  const auto is_gone = [&](int rank) { return gone.contains(rank); };
  if (std::ranges::none_of(awaited, is_gone)) return std::nullopt;
  if (!noticed) noticed = Clock::now();
  if (Clock::now() - *noticed < exit_grace) return std::nullopt;
  // One that gave up only followed another, which is the one to name.
  const auto first = std::ranges::min_element(gone, {}, [&](const auto& entry) {
    return std::pair(entry.second.state == Report::State::GaveUp,
                     std::ranges::count(awaited, entry.first) == 0);
  });
  return explain_departure(first->first, first->second, own_report().text);
}

std::string Watch::diagnose_timeout() {
  Survey survey{.waiting_in = own_report().text};
  {
    const std::scoped_lock lock(mutex_);
    survey.last_meeting = last_meeting_.text();
  }
  use_board([&](Board& board) {
    survey.others = others_;
    board.ask_all();
  });
  for (Seconds waited{}; waited < time_to_answer && survey.reports.size() < survey.others.size();
       waited += tick) {
    std::this_thread::sleep_for(tick);
    use_board([&](Board& board) {
      if (!board_allows_threads_) board.poll(own_report());
      survey.reports = board.departures();
      survey.reports.merge(board.answers());
    });
  }
  return explain_timeout(timeout_, survey);
}

void Watch::wait(const std::function<bool()>& ready, std::span<const int> awaited,
                 const std::atomic<bool>* cancelled) {
  WaitResult result = wait_until(ready, std::min(tick, timeout_), cancelled);
  if (result == WaitResult::Ready) return;

  ++long_waits_;
  const auto ended = c10::make_scope_exit([&] { --long_waits_; });
  std::optional<std::string> failure;
  std::optional<Clock::time_point> noticed;
  auto last_look = Clock::now();
  const auto is_over = [&] {
    if (ready()) return true;
    if (Clock::now() - last_look < tick) return false;
    last_look = Clock::now();
    failure = find_departure(awaited, noticed);
    return failure.has_value();
  };
  if (result == WaitResult::TimedOut) result = wait_until(is_over, timeout_ - tick, cancelled);
  if (result == WaitResult::Cancelled) fail("a wait for the other ranks was cancelled");
  if (result == WaitResult::TimedOut) failure = diagnose_timeout();
  if (!failure) return;
  has_given_up_ = true;
  throw RankLost(labelled(*failure));
}

}  // namespace accel::detail
