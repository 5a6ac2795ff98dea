#include "base/waiting.hpp"

#include <algorithm>
#include <thread>

namespace accel::detail {

WaitResult wait_until(const std::function<bool()>& ready, Seconds timeout,
                      const std::atomic<bool>* cancelled) {
  using namespace std::chrono_literals;
  // Some microseconds. Most waits are shorter, and a system call would double them.
  constexpr int spins = 4096;
  for (int spin = 0; spin < spins; ++spin) {
    if (ready()) return WaitResult::Ready;
  }
  const auto start = std::chrono::steady_clock::now();
  while (!ready()) {
    const Seconds waited = std::chrono::steady_clock::now() - start;
    if (waited > timeout) return WaitResult::TimedOut;
    if (cancelled != nullptr && *cancelled) return WaitResult::Cancelled;
    if (waited < 5ms) {
      std::this_thread::yield();
    } else {
      // Oversleeping then adds about 1% to the wait.
      std::this_thread::sleep_for(std::min<Seconds>(waited / 100, 1ms));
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
