// The side channel on which ranks tell each other how they are, whatever their collectives do.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "base/waiting.hpp"

namespace accel::detail {

struct Report {
  enum class State : std::uint8_t {
    Working,
    Waiting,
    Left,
    Threw,   ///< The rank left because of an exception.
    GaveUp,  ///< One of its waits failed.
    Lost,    ///< Its heartbeat stopped, as another rank reports.
  };

  State state = State::Working;
  /// The rank's last operation, and its line in the program.
  std::string text{};

  [[nodiscard]] std::string bytes() const { return static_cast<char>(state) + text; }
  static Report from(std::string_view bytes) {
    return {.state = static_cast<State>(bytes.at(0)), .text = std::string(bytes.substr(1))};
  }
};

/// By rank in the job.
using Reports = std::map<int, Report>;

/// Carries `Report`s between ranks. One thread at a time may use it, and no call waits for a rank.
class Board {
 public:
  virtual ~Board() = default;

  /// Receives messages, and answers questions with `own`. Call it several times a second.
  virtual void poll(const Report& own) = 0;
  /// Tells all ranks that this one has left. Nothing is called after it.
  virtual void leave(const Report& own) = 0;
  /// The other ranks that have left or are lost.
  virtual Reports departures() = 0;

  /// Asks every other rank for its report.
  virtual void ask_all() = 0;
  /// The reports that have come since `ask_all`.
  virtual Reports answers() = 0;

  /// Whether it may be used while another thread communicates.
  [[nodiscard]] virtual bool allows_threads() const = 0;
};

}  // namespace accel::detail
