#pragma once

#include <optional>

#include "weights/weight.hpp"

namespace accel::detail {

/// Watches a weight whose gradient came from a plain `loss.backward()`, and so has not been
/// averaged yet. To clip that gradient, or to update the weight with it, would make the ranks
/// diverge.
class PlainBackward final : public Weight::Attachment {
 public:
  explicit PlainBackward(const Weight& weight) : weight_(weight) {}

  /// After each plain backward. Throws if the weight has changed since the one before.
  void note();
  /// Before accel averages the gradient. Throws if the program has changed it other than by
  /// clearing.
  void settle();
  void on_gradient_dropped() override { digests_.reset(); }

 private:
  struct Digests {
    uint64_t weight;
    uint64_t gradient;
  };
  const Weight& weight_;
  std::optional<Digests> digests_;
};

}  // namespace accel::detail
