#include "checkpoint/background_save.hpp"

#include <unistd.h>

#include <cstdlib>

#include "base/phases.hpp"
#include "base/report.hpp"

namespace accel::detail {
namespace {

// exit() runs no destructors of local variables, so its handler must find the save itself.
BackgroundSave* running = nullptr;
bool has_lost_a_save = false;
// A child of fork() has the handler, but not the thread.
pid_t saving_process = 0;

}  // namespace

BackgroundSave::~BackgroundSave() { finish(); }

void BackgroundSave::start(std::function<void()> save) {
  // Handlers run in reverse order, so this one comes before MPI's.
  if (std::exchange(saving_process, getpid()) == 0) on_exit(at_exit, nullptr);
  save_ = std::async(std::launch::async, [save = std::move(save)]() mutable {
    leave_thread_out_of_phases();
    std::exchange(save, nullptr)();
  });
  running = this;
}

void BackgroundSave::wait() {
  if (!save_.valid()) return;
  running = nullptr;
  save_.get();
}

void BackgroundSave::finish() noexcept try { wait(); } catch (const std::exception& error) {
  has_lost_a_save = true;
  std::fprintf(stderr, "%s\naccel: the last checkpoint was not saved\n", error.what());
}

void BackgroundSave::at_exit(int status, void* /*argument*/) {
  if (getpid() != saving_process) return;
  if (running != nullptr) running->finish();
  // glibc goes on with the remaining handlers, and ends with the newer status.
  if (has_lost_a_save && status == 0) std::exit(1);
}

}  // namespace accel::detail
