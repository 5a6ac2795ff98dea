// The values for `Accelerator::log`, and the interface for a tracker of your own.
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
  /// [height, width], or [channels, height, width] with 1, 3 or 4 channels. The values are uint8,
  /// or floating-point from 0 to 1. A `Tracker` always gets uint8 [channels, height, width] on the
  /// CPU.
  at::Tensor pixels;
};

struct Histogram {
  /// A tensor of any shape. A `Tracker` gets its finite values, as a vector on the CPU.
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
  /// Throws if the tensor has several elements. On a GPU this waits for the value.
  LogValue(const at::Tensor& number);
  LogValue(Image image) : value_(std::move(image)) {}
  LogValue(Histogram histogram) : value_(std::move(histogram)) {}

  /// Returns the value if it is a `T`, or else null. `T` is `double`, `std::string`, `Image` or
  /// `Histogram`.
  template <typename T>
  [[nodiscard]] const T* get_if() const {
    return std::get_if<T>(&value_);
  }

  /// The number in its original type, or empty if the value is not a number. Use it for
  /// hyperparameters, where `true` is not 1 and a seed needs all its digits.
  [[nodiscard]] const std::optional<Exact>& exact() const { return exact_; }

 private:
  std::variant<double, std::string, Image, Histogram> value_;
  std::optional<Exact> exact_;
};

using LogValues = std::map<std::string, LogValue>;

struct TrackerRun {
  std::string project_name{};
  /// A run that resumes from a checkpoint keeps its name.
  std::string run_name{};
  /// The hyperparameters: numbers and texts.
  LogValues config{};
  /// Set if training continues from a checkpoint. The run's records after this step are obsolete,
  /// and those steps will be logged again. It is unset while the program only evaluates the
  /// checkpoint.
  std::optional<int64_t> resumed_after{};
  /// Whether a checkpoint was loaded. A record may then repeat a name and step that the run has.
  bool from_checkpoint = false;
};

struct LogRecord {
  LogValues values{};
  int64_t step = 0;
  /// The time of the call to `log`, in seconds since 1970.
  double time = 0;
};

enum class RunStatus : std::uint8_t { Finished, Failed };

/// The base class for a tracker of your own. It runs on the main process, on its own thread, so it
/// may be slow. Its exceptions become warnings. `start` is called before the first record.
///
/// After a checkpoint is loaded, `finish` and `start` are called again. If the program logs between
/// that load and further training, they are called once more when training continues.
class Tracker {
 public:
  Tracker() = default;
  Tracker(const Tracker&) = delete;
  Tracker& operator=(const Tracker&) = delete;
  virtual ~Tracker() = default;

  virtual void start(const TrackerRun& /*run*/) {}
  virtual void log(const LogRecord& record) = 0;
  /// Called after each group of records, about once a second. If it throws, it is called again.
  virtual void flush() {}
  /// The status is `Failed` if the run ends by an exception, or by `exit` with a non-zero status.
  virtual void finish(RunStatus /*status*/) {}
};

struct InitTrackersOptions {
  /// By default the current time and some random digits.
  std::string run_name{};
  /// Trackers of your own, in addition to those of the option `log_with`.
  std::vector<std::shared_ptr<Tracker>> trackers{};
};

}  // namespace accel
