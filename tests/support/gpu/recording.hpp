// The simulated GPU's CUDA graphs.
#pragma once

#include <functional>

#include "device/gpus.hpp"

namespace accel::tests {

/// Like a CUDA graph, it changes nothing while it records, and a replay works on the same memory
/// with the same constants, whatever has become of the program's tensors.
class SimulatedRecording final : public detail::GpuRecording {
 public:
  explicit SimulatedRecording(c10::function_ref<void()> work);
  void replay() override;

  /// The one that this thread is making, or null. Operators that a kernel calls do not see it.
  static SimulatedRecording* in_progress();

  /// Runs an operator's kernel, so that its results get their shapes, and notes how to repeat it.
  /// `written` are the tensors that it changes.
  void add(const std::vector<at::Tensor>& written, c10::function_ref<std::function<void()>()> run);

 private:
  std::vector<std::function<void()>> launches_;
  /// Tensors and their earlier values.
  std::vector<std::pair<at::Tensor, at::Tensor>> overwritten_;
};

}  // namespace accel::tests
