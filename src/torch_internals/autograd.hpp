// The parts of autograd's engine that have no public C++ interface.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/AutogradState.h>

#include <functional>
#include <string_view>

namespace accel::detail {

/// False if another library, such as Python's torch, has replaced autograd's engine. Recomputation
/// and tracing need accel's own.
bool can_replace_engine();

/// The C++ form of `torch.autograd.graph.saved_tensors_hooks`: the newest scope of a thread packs
/// the tensors that its operations save for backward. Autograd no longer checks them for writes.
class SavedTensorScope {
 public:
  using Unpack = std::function<at::Tensor()>;
  /// Gets a detached tensor that shares the saved one's memory and version.
  using Pack = std::function<Unpack(const at::Tensor&)>;

  /// Throws if another library, such as Python's torch, has replaced autograd's engine.
  explicit SavedTensorScope(Pack pack);
  SavedTensorScope(const SavedTensorScope&) = delete;
  SavedTensorScope& operator=(const SavedTensorScope&) = delete;
  ~SavedTensorScope();

  /// Whether this thread has one.
  static bool is_active();
  /// Saves a tensor as an operation would: through the newest scope, or else as it is.
  static Unpack save(const at::Tensor& tensor);

 private:
  Pack pack_;
  SavedTensorScope* outer_;
  /// A backward pass inside the scope stays on this thread, and not on a device's, to be seen.
  bool was_multithreaded_ = c10::AutogradState::get_tls_state().get_multithreading_enabled();
};

/// While alive, each backward that this thread starts runs inside `around`, which must first fill
/// the placeholders. Throws as `SavedTensorScope` does.
class AroundBackward {
 public:
  using Around = std::function<void(c10::function_ref<void()>)>;

  explicit AroundBackward(Around around);
  AroundBackward(const AroundBackward&) = delete;
  AroundBackward& operator=(const AroundBackward&) = delete;
  ~AroundBackward();

 private:
  Around around_;
  const Around* outer_;
};

/// Whether this thread is running a node of autograd's graph.
bool is_in_backward();
/// A number for the backward pass that this thread is in, or -1.
int current_backward();
/// Whether this thread runs the backward of an autograd function of the program's own.
bool is_in_programs_function();

/// Whether the name of some node in the graph of `loss` contains `name`.
bool has_node(const at::Tensor& loss, std::string_view name);

/// Whether backward from `loss` would reach a leaf tensor that `matches`.
bool has_leaf(const at::Tensor& loss, c10::function_ref<bool(const at::Tensor&)> matches);

/// Whether all rows of the loss come through nodes whose names contain `name`: it has such a node,
/// and so has the input of each matrix product, convolution or embedding between it and the loss.
bool has_rows_only_from(const at::Tensor& loss, std::string_view name);

/// Runs backward with zero gradients from each node of the graph whose name contains `name`.
void backward_from_nodes(const at::Tensor& loss, std::string_view name, bool retain_graph);

/// Visits each leaf behind `loss` that is an operand of a matrix product, convolution or LSTM,
/// itself or as a view or cast, with the dtype of that result. A leaf times itself does not count.
void for_each_product_of_leaf(const at::Tensor& loss,
                              c10::function_ref<void(const at::Tensor&, at::ScalarType)> visit);

}  // namespace accel::detail
