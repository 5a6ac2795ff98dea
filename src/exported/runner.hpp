#pragma once

#include <mutex>

#include "exported/input_check.hpp"
#include "exported/stored_weights.hpp"
#include "graph/capture.hpp"

namespace accel::detail {

/// Calls one graph of an exported program, on the device and in the dtype that its weights now
/// have.
class ProgramRunner {
 public:
  /// `state` has the model's parameters and buffers, and `constants` the program's other tensors.
  /// Throws `Error` if the graph cannot run in this process, or needs a tensor that is not there.
  ProgramRunner(const ExportedProgram& program, Graph graph, const TensorsByName& state,
                const TensorsByName& constants, std::vector<std::string> trusted_namespaces);

  [[nodiscard]] const std::vector<std::string>& input_names() const { return check_.names(); }
  /// A number among the outputs becomes a tensor, and `None` an undefined one.
  std::vector<at::Tensor> run(std::span<const at::Tensor> inputs);

 private:
  [[nodiscard]] Retargeting find_target(std::span<const at::Tensor> inputs) const;
  void retarget(const Retargeting& target);
  GpuCapture& captured();

  std::shared_ptr<const Graph> graph_;
  std::vector<std::string> trusted_namespaces_;
  InputCheck check_;
  Retargeting recorded_;
  /// For each of the graph's inputs: its kind, and its tensor unless the user gives it.
  std::vector<std::pair<ProgramInput::Kind, at::Tensor>> inputs_;
  /// The floating parameters that had the model's usual dtype, and a weight that tells the device.
  std::vector<at::Tensor> typical_;
  at::Tensor first_weight_;

  std::mutex mutex_;
  std::shared_ptr<const Interpreter> interpreter_;
  /// Made at the first call under the option `compile`, on a CPU or on a GPU.
  std::shared_ptr<const Interpreter> compiled_;
  std::optional<GpuCapture> capture_;
};

}  // namespace accel::detail
