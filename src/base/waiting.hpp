// Waiting for other processes, with a deadline.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>

namespace accel::detail {

using Seconds = std::chrono::duration<double>;

enum class WaitResult : std::uint8_t { Ready, TimedOut, Cancelled };

/// Polls `ready`. It spins for a moment, then yields, then sleeps, so that a short wait costs no
/// latency and a long one leaves the core to the rank that is being waited for.
WaitResult wait_until(const std::function<bool()>& ready, Seconds timeout,
                      const std::atomic<bool>* cancelled = nullptr);

/// Calls a costly `ready` every few milliseconds. Returns false if the timeout passes first.
bool poll_until(const std::function<bool()>& ready, Seconds timeout);

/// For a thread that shares a core with computation. Spinning would take half of that core, and
/// after a yield the thread would not run again for milliseconds, whereas one that wakes up runs at
/// once.
void sleep_in_waits_on_this_thread();

}  // namespace accel::detail
