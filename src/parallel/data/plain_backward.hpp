#pragma once

#include <cstdint>
#include <optional>

namespace accel::detail {

struct Parameter;

/// Watches a weight whose gradient came from a plain `loss.backward()`, and so is this rank's own
/// until accel averages it. To clip that, or to update the weight with it, would part the ranks.
class PlainBackward {
 public:
  /// After each such backward. Throws if the weight has changed since the one before.
  void note(const Parameter& parameter);
  /// Before accel takes the gradient over. Throws if the program has changed it, other than by
  /// clearing.
  void settle(const Parameter& parameter);

 private:
  struct Digests {
    uint64_t weight;
    uint64_t gradient;
  };
  std::optional<Digests> digests_;
};

}  // namespace accel::detail
