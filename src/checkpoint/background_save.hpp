#pragma once

#include <functional>
#include <future>

namespace accel::detail {

/// Runs one save at a time on a thread. A failure that the program never sees, because it ends
/// without another `wait`, is printed and makes the process exit with 1.
class BackgroundSave {
 public:
  BackgroundSave() = default;
  BackgroundSave(const BackgroundSave&) = delete;
  BackgroundSave& operator=(const BackgroundSave&) = delete;
  ~BackgroundSave();

  /// The previous save must have been waited for.
  void start(std::function<void()> save);
  /// Waits for the running save, if any, and rethrows its exception.
  void wait();

 private:
  static void at_exit(int status, void* argument);
  void finish() noexcept;

  std::future<void> save_;
};

}  // namespace accel::detail
