// Output for people, on standard error. None of it needs an `Accelerator`.
#pragma once

#include <accel/options.hpp>

#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <utility>

namespace accel {

struct ProgressBarOptions {
  std::string description{};
  /// Without it there is a count and a rate, but no bar.
  std::optional<int64_t> total{};
  /// What a resumed run has done before. It does not count towards the rate.
  int64_t initial = 0;
  std::string unit = "step";
};

/// Shows on the main process only. In a terminal it redraws one line. Elsewhere it writes a plain
/// line after the first update, at each tenth of the total, and at least every 30 seconds.
class ProgressBar {
 public:
  explicit ProgressBar(ProgressBarOptions options = {});
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  /// Leaves its last state on a line.
  ~ProgressBar();

  void update(int64_t count = 1);
  /// Follows the figures from the next update on, such as "loss 2.31".
  void set_postfix(std::string text);

 private:
  class Display;
  std::unique_ptr<Display> display_;
};

struct LoggerOptions {
  /// By default the option `log_level`.
  std::optional<LogLevel> log_level{};
  bool main_process_only = true;
  /// All ranks' lines come in the order of the ranks. Each call is then collective.
  bool in_order = false;
};

namespace detail {
void write_log_line(const std::string& name, const LoggerOptions& options, LogLevel level,
                    const std::string& text);

template <typename... Values>
std::string join_with_spaces(const Values&... values) {
  std::ostringstream line;
  [[maybe_unused]] const char* separator = "";
  ((line << std::exchange(separator, " ") << values), ...);
  return std::move(line).str();
}
}  // namespace detail

/// Writes the values, separated by spaces, after the time, the level, its name and the rank. Any
/// thread may use it, except with `in_order`.
class Logger {
 public:
  explicit Logger(std::string name, LoggerOptions options = {})
      : name_(std::move(name)), options_(options) {}

  void debug(const auto&... values) const { write(LogLevel::Debug, values...); }
  void info(const auto&... values) const { write(LogLevel::Info, values...); }
  void warning(const auto&... values) const { write(LogLevel::Warning, values...); }
  void error(const auto&... values) const { write(LogLevel::Error, values...); }

 private:
  void write(LogLevel level, const auto&... values) const {
    detail::write_log_line(name_, options_, level, detail::join_with_spaces(values...));
  }

  std::string name_;
  LoggerOptions options_;
};

}  // namespace accel
