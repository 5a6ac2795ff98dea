#pragma once

#include "base/report.hpp"
#include "graph/interpreter.hpp"

namespace accel::detail {

struct CapturedCall;

/// What `compile` does on a GPU. Once a graph is called a few times in a row with the same shapes,
/// its forward and backward become CUDA graphs, as in `torch.cuda.make_graphed_callables`. A call
/// that the capture does not fit runs through the interpreter. Not thread-safe.
class GpuCapture {
 public:
  /// `is_state` marks the inputs that stay where they are from call to call, such as weights.
  GpuCapture(const Graph& graph, std::shared_ptr<const Interpreter> interpreter,
             std::vector<bool> is_state);

  Values run(Values inputs);

 private:
  /// All that a capture builds in, apart from the values of tensors.
  using Signature = std::vector<int64_t>;

  [[nodiscard]] std::optional<std::string> find_obstacle(const Values& inputs) const;
  [[nodiscard]] Signature signature_of(const Values& inputs) const;
  void give_up(std::string_view reason);

  std::shared_ptr<const Interpreter> interpreter_;
  std::vector<bool> is_state_;
  /// A call that makes the host wait for the GPU.
  std::optional<std::string> waiting_call_;
  bool has_batch_norm_ = false;
  bool has_given_up_ = false;
  OneTimeWarning warning_;

  Signature last_;
  int repeats_ = 0;
  int captures_ = 0;
  Signature captured_signature_;
  std::shared_ptr<CapturedCall> captured_;
};

}  // namespace accel::detail
