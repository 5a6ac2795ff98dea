// A float32 weight that a model's forward sees in 16 bits.
#pragma once

#include <ATen/core/Tensor.h>

namespace accel::detail {

class Operation;

/// While alive, gives some of the operations that read a float32 weight under autocast its rounded
/// values. Other operations, and all outside autocast, get the weight as it is.
class LowPrecisionForm {
 public:
  enum class Readers : std::uint8_t {
    /// The operations for which autocast would cast the weight anyway.
    Autocast,
    /// Also embeddings, and operations whose other operands are all in 16 bits.
    Most,
  };

  /// `rounded`, if defined, has the strides of `weight` and is kept up to date by the caller. It is
  /// then used in place of a cast, so the graph holds no copy and the weight itself is not read.
  LowPrecisionForm(const at::Tensor& weight, at::ScalarType dtype, Readers readers,
                   at::Tensor rounded = {});
  LowPrecisionForm(const LowPrecisionForm&) = delete;
  LowPrecisionForm& operator=(const LowPrecisionForm&) = delete;
  ~LowPrecisionForm();

  /// Puts rounded values among an operation's arguments where they belong. Returns true if it has
  /// also run the operation.
  static bool offer(Operation& operation);

 private:
  /// The form of a weight or of a view of it, or null.
  static const LowPrecisionForm* of(const at::Tensor& tensor);
  struct Operands;
  static Operands survey(const Operation& operation);
  static void round_arguments(Operation& operation);
  static bool answer_cast(Operation& operation);
  /// The rounded values of the weight or of a view of it. Their gradient flows back to it.
  [[nodiscard]] at::Tensor values_of(const at::Tensor& view) const;

  /// Keeps another storage from getting the address by which this form is found.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  at::ScalarType dtype_;
  Readers readers_;
  at::Tensor rounded_;
};

}  // namespace accel::detail
