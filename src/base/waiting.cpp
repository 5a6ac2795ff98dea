#include "base/waiting.hpp"

#include <algorithm>
#include <thread>

namespace accel::detail {

namespace {

thread_local bool always_sleeps = false;

}  // namespace

void sleep_in_waits_on_this_thread() { always_sleeps = true; }

WaitResult wait_until(const std::function<bool()>& ready, Seconds timeout,
                      const std::atomic<bool>* cancelled) {
  using namespace std::chrono_literals;
  // Some microseconds. Most waits are shorter, and a system call would double them.
  constexpr int spins = 4096;
  constexpr int spins_per_look_at_clock = 64;  // `ready` may be slow.
  const auto start = std::chrono::steady_clock::now();
  for (int spin = 1; spin <= spins && !always_sleeps; ++spin) {
    if (ready()) return WaitResult::Ready;
    if (spin % spins_per_look_at_clock == 0 && std::chrono::steady_clock::now() - start > 1ms)
      break;
  }
  while (!ready()) {
    const Seconds waited = std::chrono::steady_clock::now() - start;
    if (waited > timeout) return WaitResult::TimedOut;
    if (cancelled != nullptr && *cancelled) return WaitResult::Cancelled;
    if (waited < 5ms && !always_sleeps) {
      std::this_thread::yield();
    } else {
      // Oversleeping then adds about 1% to the wait.
      std::this_thread::sleep_for(
          std::clamp<Seconds>(waited / 100, always_sleeps ? 200us : 50us, 1ms));
    }
  }
  return WaitResult::Ready;
}

bool poll_until(const std::function<bool()>& ready, Seconds timeout) {
  const auto start = std::chrono::steady_clock::now();
  while (!ready()) {
    if (std::chrono::steady_clock::now() - start > timeout) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

}  // namespace accel::detail
