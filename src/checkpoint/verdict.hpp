#pragma once

#include <exception>

#include "comm/communicator.hpp"

namespace accel::detail {

/// Holds back this rank's first error, so that it can go on with the collectives that the others
/// expect, and then fails all ranks together.
class Verdict {
 public:
  /// Runs `work` and records what it throws. After a failure it runs nothing.
  void attempt(c10::function_ref<void()> work);

  /// Collective. Throws on all ranks if any has failed. It is `Damage` only if every failure was.
  void settle(Communicator& ranks, std::string_view call) const;

 private:
  std::exception_ptr error_;
  std::string message_;
  bool is_damage_ = false;
};

/// Collective. Runs `work`, which must not communicate, and throws on all ranks if it fails on any.
void on_all_ranks(Communicator& ranks, std::string_view call, c10::function_ref<void()> work);

}  // namespace accel::detail
