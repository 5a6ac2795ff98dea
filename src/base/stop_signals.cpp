#include "base/stop_signals.hpp"

#include <array>
#include <atomic>
#include <csignal>

namespace accel::detail {
namespace {

struct Taken {
  int number;
  struct sigaction earlier{};
};

std::array<Taken, 2> taken_signals{{{.number = SIGTERM}, {.number = SIGUSR1}}};
std::atomic<bool> was_signalled = false;

void on_stop_signal(int number, siginfo_t* info, void* context) {
  was_signalled = true;
  for (const auto& [own, earlier] : taken_signals) {
    if (own != number || earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN) continue;
    (earlier.sa_flags & SA_SIGINFO) != 0 ? earlier.sa_sigaction(number, info, context)
                                         : earlier.sa_handler(number);
  }
}

bool is_taken(int number) {
  struct sigaction present{};
  sigaction(number, nullptr, &present);
  return present.sa_sigaction == on_stop_signal;
}

}  // namespace

StopSignals::StopSignals() {
  was_signalled = false;
  struct sigaction action{};
  action.sa_sigaction = on_stop_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (auto& [number, earlier] : taken_signals) {
    if (is_taken(number)) continue;
    sigaction(number, nullptr, &earlier);  // Before the handler can read it.
    sigaction(number, &action, nullptr);
  }
}

StopSignals::~StopSignals() {
  for (const auto& [number, earlier] : taken_signals) {
    if (!was_signalled && is_taken(number)) sigaction(number, &earlier, nullptr);
  }
}

bool StopSignals::has_come() { return was_signalled; }

}  // namespace accel::detail
