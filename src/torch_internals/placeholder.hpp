// Tensors that get their values later, for recording a module's operators without running them.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/edge.h>

namespace accel::detail {

/// All that a module's code can learn of a tensor without reading it.
struct TensorForm {
  static TensorForm of(const at::Tensor& tensor);

  at::DimVector sizes;
  at::DimVector strides;
  at::ScalarType dtype;
  c10::Device device;
  bool requires_grad;
};

/// What owes placeholders their values.
class ValueSource {
 public:
  ValueSource() = default;
  ValueSource(const ValueSource&) = delete;
  ValueSource& operator=(const ValueSource&) = delete;
  virtual ~ValueSource() = default;

  /// Called when code reaches for a placeholder's memory, as by `data_ptr()`.
  virtual void fill_placeholders() = 0;
};

/// Follows a tensor without memory, and does not keep it alive. `fill` turns the tensor into an
/// ordinary one in place, so every handle that the program has kept gets the values.
class Placeholder {
 public:
  /// Also returns the tensor. Without `source`, which can expire, a read of it throws.
  static std::pair<Placeholder, at::Tensor> make(const TensorForm& form,
                                                 std::weak_ptr<ValueSource> source, size_t number);
  /// The number of a tensor that waits for `source`, and nothing for any other.
  static std::optional<size_t> number_of(const at::Tensor& tensor, const ValueSource& source);

  /// Whether the program, or an autograd node of its own, still holds the tensor.
  [[nodiscard]] bool is_held() const;
  /// Whether the program has given it a hook, or used it with an autograd function of its own.
  /// Operators must then take the tensor itself, and not the values that it stands for.
  [[nodiscard]] bool is_in_autograd() const;
  [[nodiscard]] bool has_hook() const;
  void require_grad();
  /// With `is_shared`, other tensors use the memory of `values`, and autograd must know that.
  void fill(at::Tensor values, bool is_shared) const;

  /// The edge that a filled placeholder's own leads to. Any other stays as it is.
  static torch::autograd::Edge behind(const torch::autograd::Edge& edge);

 private:
  explicit Placeholder(const at::Tensor& tensor) : tensor_(tensor.getIntrusivePtr()) {}
  [[nodiscard]] at::Tensor lock() const;
  void connect(const at::Tensor& values) const;

  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor_;
  /// Its `grad_fn`, if it requires a gradient.
  decltype(torch::autograd::Edge::function) node_;
};

/// While alive, a tensor has the shape and the storage of `stand_in`.
class Disguise {
 public:
  Disguise(at::Tensor tensor, const at::Tensor& stand_in);
  Disguise(const Disguise&) = delete;
  Disguise& operator=(const Disguise&) = delete;
  ~Disguise();

 private:
  at::Tensor tensor_;
  c10::Storage storage_;
  TensorForm form_;
  int64_t offset_;
};

}  // namespace accel::detail
