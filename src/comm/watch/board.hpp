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
    Threw,   ///< It left because of an exception.
    GaveUp,  ///< It waited in vain.
    Lost,    ///< Another rank says so, since it has fallen silent.
  };

  State state = State::Working;
  /// What it last did.
  std::string text{};

  [[nodiscard]] std::string bytes() const { return static_cast<char>(state) + text; }
  static Report from(std::string_view bytes) {
    return {.state = static_cast<State>(bytes.at(0)), .text = std::string(bytes.substr(1))};
  }
};

/// By rank in the job.
using Reports = std::map<int, Report>;

/// One thread at a time may use it. No call waits for another rank.
class Board {
 public:
  virtual ~Board() = default;

  /// To be called several times a second. Takes in news, and answers questions with `own`.
  virtual void tend(const Report& own) = 0;
  /// Tells all ranks that this one has left. Nothing is called after it.
  virtual void leave(const Report& own) = 0;
  /// The other ranks that have left or are lost.
  virtual Reports departures() = 0;

  virtual void ask_all() = 0;
  /// Of the other ranks that have answered since `ask_all`.
  virtual Reports answers() = 0;

  /// Whether it may be used while another thread communicates.
  [[nodiscard]] virtual bool allows_threads() const = 0;
};

}  // namespace accel::detail
