#pragma once

#include <mutex>
#include <set>

#include "exported/input_check.hpp"
#include "exported/stored_weights.hpp"
#include "graph/capture.hpp"
#include "torch_internals/allocator.hpp"

namespace accel::detail {

/// What `prepare` has decided for a graph.
struct GraphChanges {
  /// The graph for a rank that has slices of the weights. Null if none is cut.
  std::shared_ptr<const Graph> sliced{};
  std::set<std::string> recomputed{};
};

/// Which form of a graph a call runs.
struct GraphForm {
  bool is_sliced = false;
  /// For a pipeline: the modules with which the later stages begin, and the stage to run.
  std::vector<std::string> split_points{};
  size_t stage = 0;

  auto operator<=>(const GraphForm&) const = default;
};

/// Calls one graph of an exported program, on the device and in the dtype that its weights now
/// have.
class ProgramRunner {
 public:
  /// `state` has the model's parameters and buffers, and `constants` the program's other tensors.
  /// Throws `Error` if the graph cannot run in this process, or needs a tensor that is not there.
  ProgramRunner(const ExportedProgram& program, Graph graph, const TensorsByName& state,
                const TensorsByName& constants, std::vector<std::string> trusted_namespaces);

  [[nodiscard]] const std::vector<std::string>& input_names() const { return check_.names(); }
  [[nodiscard]] const Graph& graph() const { return *graph_; }
  /// The parameters, buffers and constants, by their value's index.
  [[nodiscard]] std::map<size_t, at::Tensor> state() const;
  /// Those that each pipeline stage uses. Throws as `split_into_stages` does.
  [[nodiscard]] std::vector<std::vector<at::Tensor>> state_of_stages(
      std::span<const std::string> split_points) const;

  void change(GraphChanges changes);
  /// A number among the outputs becomes a tensor, and `None` an undefined one. A stage after the
  /// first takes what the one before it has returned.
  std::vector<at::Tensor> run(std::span<const at::Tensor> inputs, const GraphForm& form);

 private:
  [[nodiscard]] Retargeting find_target(std::span<const at::Tensor> inputs) const;
  void retarget(const Retargeting& target);
  std::shared_ptr<const Interpreter> interpreter_for(const GraphForm& form, bool fuses);
  [[nodiscard]] Values gather_inputs(std::span<const at::Tensor> inputs, size_t stage) const;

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
  GraphChanges changes_;
  /// The other forms, each with and without the passes of `compile`. Made at their first call.
  std::map<std::pair<GraphForm, bool>, std::shared_ptr<const Interpreter>> forms_;
  GpuCapture capture_;
  std::optional<KeepFreedMemory> kept_memory_;
};

}  // namespace accel::detail
