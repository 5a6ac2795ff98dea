// A progress bar and a logger. Both write to standard error, and neither needs an `Accelerator`.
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
  /// If it is unset, the display has a count and a rate, but no bar.
  std::optional<int64_t> total{};
  /// The count to start from, for a resumed run. It does not count towards the rate.
  int64_t initial = 0;
  std::string unit = "step";
};

/// A progress bar, shown on the main process only. In a terminal it redraws one line. Elsewhere it
/// writes a plain line after the first update, at each tenth of the total, and at least every 30
/// seconds.
class ProgressBar {
 public:
  explicit ProgressBar(ProgressBarOptions options = {});
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  /// Prints the bar's final state on its own line.
  ~ProgressBar();

  void update(int64_t count = 1);
  /// Sets a text, such as "loss 2.31", that ends the line from the next `update` on.
  void set_postfix(std::string text);

 private:
  class Display;
  std::unique_ptr<Display> display_;
};

struct LoggerOptions {
  /// The lowest level to show. By default `Options::log_level`.
  std::optional<LogLevel> log_level{};
  bool main_process_only = true;
  /// Prints every rank's line, in rank order. Each logging call is then collective.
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

/// Each call writes one line: the time, the level, the logger's name, the rank, and then the
/// values, separated by spaces. Any thread may use a logger, unless it has `in_order`.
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
