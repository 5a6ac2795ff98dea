// accel's own implementations of some operators, for float32 tensors on the CPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>
#include <vector>

namespace accel::detail {

using Tensors = std::vector<at::Tensor>;

inline const float* floats_of(const at::Tensor& tensor) { return tensor.const_data_ptr<float>(); }
inline float* floats_in(const at::Tensor& tensor) { return tensor.mutable_data_ptr<float>(); }

/// What one call of `Kernel::backward` works with.
struct KernelBackward {
  /// Undefined where `Kernel::reads_in_backward` is false.
  Tensors inputs;
  /// What `Kernel::forward` returned after its result.
  Tensors notes;
  /// Of the result.
  at::Tensor gradient;
  std::vector<bool> needs_gradient;
  std::vector<std::vector<int64_t>> shapes;
  /// For an input that is a weight, or a view of all of it: that weight. Else undefined.
  Tensors leaves;
  std::vector<bool> is_leaf;

  /// Contiguous, uninitialised memory for an input's gradient: its place in a bucket if possible.
  [[nodiscard]] at::Tensor allocate(size_t input) const;
  /// A gradient for this input that an earlier kernel has returned, and that autograd has yet to
  /// accumulate. Adding to it saves a second tensor. Undefined if there is none.
  [[nodiscard]] at::Tensor find_pending(size_t input) const;
};

/// One operator with its gradient. Both methods may read their tensors' memory, also that of
/// sharded weights, and must return new tensors that are not views.
class Kernel {
 public:
  Kernel() = default;
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  virtual ~Kernel() = default;

  /// Returns the result, and after it whatever else backward needs.
  [[nodiscard]] virtual Tensors forward(const Tensors& inputs) const = 0;
  /// Returns a gradient for each input. One that is not needed may be undefined.
  [[nodiscard]] virtual Tensors backward(const KernelBackward& pass) const = 0;
  /// Whether the needed gradients depend on this input's values.
  [[nodiscard]] virtual bool reads_in_backward(size_t /*input*/,
                                               const std::vector<bool>& /*needs_gradient*/) const {
    return true;
  }
  /// For a kernel whose `PlainForm` leaves out a last step: the gradient before that step.
  [[nodiscard]] virtual at::Tensor gradient_of_plain_form(const KernelBackward& pass) const {
    return pass.gradient;
  }
  /// Whether it is a matrix product, a convolution or an embedding, which `has_rows_only_from`
  /// asks.
  [[nodiscard]] virtual bool makes_rows() const { return false; }
};

/// The same function by LibTorch's operators.
using PlainForm = std::function<at::Tensor(const Tensors&)>;

/// Whether a kernel can take it: a float32 tensor on the CPU with elements of its own.
bool suits_kernels(const at::Tensor& tensor);

/// Runs the kernel under autograd. A backward with `create_graph` differentiates `plain` instead,
/// so that derivatives of any order are right.
at::Tensor run_kernel(std::shared_ptr<const Kernel> kernel, const Tensors& inputs, PlainForm plain);

/// While alive, kernels that run backward on this thread write weights' gradients into this memory.
class GradientPlaces {
 public:
  GradientPlaces(const GradientPlaces&) = delete;
  GradientPlaces& operator=(const GradientPlaces&) = delete;
  virtual ~GradientPlaces();

  /// Uninitialised memory in the shape of `leaf`, or undefined.
  virtual at::Tensor lend(const at::Tensor& leaf) = 0;

 protected:
  GradientPlaces();

 private:
  friend struct KernelBackward;
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  GradientPlaces* outer_;
  /// By backward pass and weight. One that autograd has added to another has expired.
  std::map<std::pair<int, void*>, WeakTensor> pending_;
};

}  // namespace accel::detail
