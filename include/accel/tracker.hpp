// What `Accelerator::log` takes, and the interface for a tracker of your own.
#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace accel {

struct Image {
  /// [height, width], or [channels, height, width] with 1, 3 or 4 channels. Bytes, or floating
  /// values from 0 to 1. A tracker gets bytes, with channels, on the CPU.
  at::Tensor pixels;
};

struct Histogram {
  /// Of any shape. A tracker gets a vector of the finite ones, on the CPU.
  at::Tensor values;
};

/// A number, a text, an image or a histogram. A tensor with one element counts as a number.
class LogValue {
 public:
  /// A number in the type in which it was given.
  using Exact = std::variant<double, float, bool, int64_t, uint64_t>;

  template <typename Number>
    requires std::is_arithmetic_v<Number>
  LogValue(Number number) : value_(static_cast<double>(number)) {
    if constexpr (std::same_as<Number, bool> || std::same_as<Number, float>) {
      exact_ = number;
    } else if constexpr (std::floating_point<Number>) {
      exact_ = static_cast<double>(number);
    } else {
      exact_ = static_cast<std::conditional_t<std::is_signed_v<Number>, int64_t, uint64_t>>(number);
    }
  }
  LogValue(const char* text) : value_(std::string(text)) {}
  LogValue(std::string text) : value_(std::move(text)) {}
  /// On a GPU this waits for the value. Throws for several elements.
  LogValue(const at::Tensor& number);
  LogValue(Image image) : value_(std::move(image)) {}
  LogValue(Histogram histogram) : value_(std::move(histogram)) {}

  /// `T` is `double`, `std::string`, `Image` or `Histogram`. Null if it is another of them.
  template <typename T>
  [[nodiscard]] const T* get_if() const {
    return std::get_if<T>(&value_);
  }

  /// For hyperparameters, where `true` is not 1 and a seed needs all its digits. Empty unless this
  /// is a number.
  [[nodiscard]] const std::optional<Exact>& exact() const { return exact_; }

 private:
  std::variant<double, std::string, Image, Histogram> value_;
  std::optional<Exact> exact_;
};

using LogValues = std::map<std::string, LogValue>;

struct TrackerRun {
  std::string project_name{};
  /// A run that is resumed from a checkpoint has the name that it had.
  std::string run_name{};
  /// The hyperparameters: numbers and texts.
  LogValues config{};
  /// Set if training goes on from a checkpoint: what the run has after this step was logged in
  /// vain, and will come again. It is not set while the program only evaluates the checkpoint.
  std::optional<int64_t> resumed_after{};
  /// Whether a checkpoint was loaded. A record may then repeat a name and step that the run has.
  bool from_checkpoint = false;
};

struct LogRecord {
  LogValues values{};
  int64_t step = 0;
  /// Of the call, in seconds since 1970.
  double time = 0;
};

enum class RunStatus : std::uint8_t { Finished, Failed };

/// Runs on the main process, on a thread of its own, so it may be slow. What it throws becomes a
/// warning. `start` comes before the first record. `finish` and `start` come again after a
/// checkpoint was loaded, and once more if the program logs before it goes on training.
class Tracker {
 public:
  Tracker() = default;
  Tracker(const Tracker&) = delete;
  Tracker& operator=(const Tracker&) = delete;
  virtual ~Tracker() = default;

  virtual void start(const TrackerRun& /*run*/) {}
  virtual void log(const LogRecord& record) = 0;
  /// Follows each group of records, about once a second. It is repeated for as long as it throws.
  virtual void flush() {}
  /// `Failed` if an exception, or `exit` with a status other than 0, ends the run.
  virtual void finish(RunStatus /*status*/) {}
};

struct InitTrackersOptions {
  /// By default the time and some random digits.
  std::string run_name{};
  /// Your own, besides those that `log_with` chooses.
  std::vector<std::shared_ptr<Tracker>> trackers{};
};

}  // namespace accel
