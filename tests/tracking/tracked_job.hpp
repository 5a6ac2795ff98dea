// Jobs of one process that log, save, resume and fail.
#pragma once

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "support/checks.hpp"

namespace accel::tests {

using Curve = std::vector<std::pair<int64_t, double>>;

/// The step plus `offset`, at each step from `first` to `last`, after the points of `before`.
inline Curve rising_curve(int64_t first, int64_t last, double offset = 0, Curve before = {}) {
  for (int64_t step = first; step <= last; ++step)
    before.emplace_back(step, static_cast<double>(step) + offset);
  return before;
}

/// A line that is not JSON is null.
inline std::vector<nlohmann::json> json_lines_in(const std::filesystem::path& path) {
  std::vector<nlohmann::json> lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const auto parsed = nlohmann::json::parse(line, nullptr, false);
    lines.push_back(parsed.is_discarded() ? nlohmann::json() : parsed);
  }
  return lines;
}

class TrackedJobTest : public FileTest {
 protected:
  std::unique_ptr<Accelerator> job(const InitTrackersOptions& options = {.run_name = "run"}) {
    auto accelerator =
        std::make_unique<Accelerator>(Options{.project_dir = temp_dir(), .log_with = log_with});
    accelerator->init_trackers(project, config, options);
    return accelerator;
  }

  /// Logs `rising_curve` as "loss", and saves at step 5 before it logs that.
  void train(Accelerator& accelerator, int first, int last, double offset = 0) const {
    for (int step = first; step <= last; ++step) {
      accelerator.backward(at::ones({}).requires_grad_());
      if (step == 5) accelerator.save_state(at_step_5());
      accelerator.log({{"loss", step + offset}});
    }
  }

  [[nodiscard]] std::filesystem::path at_step_5() const { return temp_dir() / "step_5"; }

  /// Runs `main` in a process of its own, where no exception is caught.
  static pid_t start_process(const std::function<int()>& main) {
    std::fflush(nullptr);
    const pid_t child = fork();
    if (child > 0) return child;
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    alarm(120);
    [&]() noexcept { std::exit(main()); }();  // NOLINT(*-exception-escape)
    return 0;
  }

  /// As a shell shows it.
  static int exit_code(pid_t child) {
    int status = 0;
    waitpid(child, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }

  std::vector<LoggerType> log_with{LoggerType::JSONL, LoggerType::TENSORBOARD};
  std::string project = "demo";
  LogValues config;
};

}  // namespace accel::tests
