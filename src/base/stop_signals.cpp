#include "base/stop_signals.hpp"

#include <array>
#include <atomic>
#include <csignal>

#include "base/roll_call.hpp"

namespace accel::detail {
namespace {

struct Taken {
  int number;
  struct sigaction earlier{};
  /// The earlier handler may call the one that it replaced, which can be accel's.
  std::atomic<bool> is_passing_on = false;
};

std::array<Taken, 2> taken_signals{{{.number = SIGTERM}, {.number = SIGUSR1}}};
std::atomic<bool> was_signalled = false;

void on_stop_signal(int number, siginfo_t* info, void* context) {
  was_signalled = true;
  for (auto& [own, earlier, is_passing_on] : taken_signals) {
    if (own != number || earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN) continue;
    if (is_passing_on.exchange(true)) continue;
    (earlier.sa_flags & SA_SIGINFO) != 0 ? earlier.sa_sigaction(number, info, context)
                                         : earlier.sa_handler(number);
    is_passing_on = false;
  }
}

bool is_taken(int number) {
  struct sigaction present{};
  sigaction(number, nullptr, &present);
  return present.sa_sigaction == on_stop_signal;
}

void listen_for_stop() {
  struct sigaction action{};
  action.sa_sigaction = on_stop_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (Taken& signal : taken_signals) {
    if (is_taken(signal.number)) continue;
    sigaction(signal.number, nullptr, &signal.earlier);  // Before the handler can read it.
    sigaction(signal.number, &action, nullptr);
  }
}

}  // namespace

StopSignals::StopSignals() {
  was_signalled = false;
  listen_for_stop();
  answer_roll_call(read_environment(), can_stop);
}

StopSignals::~StopSignals() {
  for (const Taken& signal : taken_signals) {
    if (!was_signalled && is_taken(signal.number))
      sigaction(signal.number, &signal.earlier, nullptr);
  }
  answer_roll_call(read_environment(), cannot_stop);
}

bool StopSignals::has_come() {
  listen_for_stop();  // The program may have installed a handler since the last call.
  return was_signalled;
}

}  // namespace accel::detail
