#pragma once

#include <accel/detail/call_site.hpp>

#include <string>

namespace accel::detail {

/// The line of the user's program that last called accel, for error messages.
struct Whereabouts {
  CallSite site{};
  /// Whether that call is still running. A model's forward does not count as a call.
  bool is_inside = false;

  static Whereabouts now();
  /// " at train.cpp:40" or " after train.cpp:40". Empty before the first call.
  [[nodiscard]] std::string text() const;
};

}  // namespace accel::detail
