#pragma once

#include "graph/interpreter.hpp"

namespace accel::detail {

struct CapturedCall;

/// What `compile` does on a GPU. Once a model runs one graph a few times in a row with the same
/// shapes, its forward and backward become CUDA graphs, as in `torch.cuda.make_graphed_callables`.
/// A call that the capture does not fit runs through the interpreter. Not thread-safe.
class GpuCapture {
 public:
  /// The graph's state must stay where it is from call to call.
  Values run(const std::shared_ptr<const Interpreter>& interpreter, Values inputs);
  /// Makes no more captures, and warns once. `reason` follows the word "since".
  void give_up(std::string_view reason);

 private:
  /// All that a capture builds in, apart from the values of tensors.
  struct Signature {
    bool operator==(const Signature&) const = default;

    std::shared_ptr<const Interpreter> interpreter;
    std::vector<int64_t> numbers;
  };

  static Signature signature_of(const std::shared_ptr<const Interpreter>& interpreter,
                                const Values& inputs);
  /// Runs the call before a capture, and gives up if it shows that a capture is wrong or useless.
  Values rehearse(const Interpreter& interpreter, Values inputs);
  void replace_capture(const Values& inputs);

  bool has_given_up_ = false;
  Signature last_;
  int repeats_ = 0;
  int captures_ = 0;
  Signature captured_signature_;
  std::shared_ptr<CapturedCall> captured_;
};

}  // namespace accel::detail
