#pragma once

#include <c10/util/Exception.h>

namespace accel::detail {

/// While alive, this thread drops each warning of LibTorch's that the process has already shown in
/// such a scope, as Python does. cuDNN's recurrent layers warn in every call on sharded weights.
class WithoutRepeatedWarnings final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override;

 private:
  c10::WarningHandler* outer_ = c10::WarningUtils::get_warning_handler();
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace accel::detail
