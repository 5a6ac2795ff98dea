#pragma once

#include <accel/detail/call_site.hpp>

#include <string>

namespace accel::detail {

/// Where the program is, going by its calls of accel.
struct Whereabouts {
  CallSite site{};
  /// If false, that call has returned. A model's forward has no line of its own.
  bool is_inside = false;

  static Whereabouts now();
  /// " at train.cpp:40" or " after train.cpp:40". Empty before the first call.
  [[nodiscard]] std::string text() const;
};

}  // namespace accel::detail
