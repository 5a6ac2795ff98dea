#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "comm/vote.hpp"

namespace accel::detail {

/// The gathering of a unit, or else the reduction of some weights' gradients.
struct Transfer {
  static constexpr int64_t none = -1;
  int64_t unit = none;
  std::vector<int64_t> weights{};

  bool operator==(const Transfer&) const = default;
};

/// Equal in all processes, and never 0.
int64_t fingerprint_of(const std::vector<Transfer>& transfers);

/// Learns which transfers a rank asks for in each *segment* of its program. A segment lasts until
/// the next collective, or until forward turns into backward or back.
///
/// A segment is known by how it begins and by how the one before it began, which tells apart the
/// passes of a loop that trains several models.
class TransferHistory {
 public:
  /// Ends the segment, and begins one. `first` is empty if its first transfer is not known yet.
  void begin(StepPart part, const Transfer& first);
  void end();
  [[nodiscard]] bool is_in(StepPart part) const { return current_ && current_->part == part; }
  void note(const Transfer& transfer);

  /// The transfers of the current segment, if they were the same the last two times, or else none.
  [[nodiscard]] std::vector<Transfer> predict() const;

 private:
  struct Segment {
    StepPart part{};
    std::pair<int64_t, int64_t> key;
    std::vector<Transfer> transfers{};
    bool has_repeated = false;
  };

  std::optional<Segment> current_;
  int64_t last_beginning_ = 0;
  std::map<std::pair<int64_t, int64_t>, Segment> known_;
};

}  // namespace accel::detail
