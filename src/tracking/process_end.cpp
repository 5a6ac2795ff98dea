#include "tracking/process_end.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <exception>

#include "base/report.hpp"

namespace accel::detail {
namespace {

using EndCallback = std::function<void(RunStatus)>;

// A plain pointer, since exit() may have destroyed static objects before it calls the handler.
std::atomic<EndCallback*> end_callback = nullptr;
std::atomic<pid_t> tracking_process = 0;
std::terminate_handler terminate_before_trackers = nullptr;

void run_end_callback(RunStatus status) {
  if (getpid() != tracking_process) return;
  const std::unique_ptr<EndCallback> callback(end_callback.exchange(nullptr));
  try {
    if (callback) (*callback)(status);
  } catch (const std::exception& error) {
    warn(without_label(error.what()));
  }
}

}  // namespace

void on_process_end(EndCallback callback) {
  const bool is_wanted = callback != nullptr;
  delete end_callback.exchange(is_wanted ? new EndCallback(std::move(callback)) : nullptr);
  if (!is_wanted) return;
  if (tracking_process.exchange(getpid()) == 0) {
    terminate_before_trackers = std::set_terminate([] {
      run_end_callback(RunStatus::Failed);
      terminate_before_trackers();
    });
  }
  // Handlers run in reverse order, so a new one comes before those of libraries that a tracker has
  // started since, such as OpenSSL.
  on_exit(
      [](int status, void* /*argument*/) {
        run_end_callback(status == 0 ? RunStatus::Finished : RunStatus::Failed);
      },
      nullptr);
}

}  // namespace accel::detail
