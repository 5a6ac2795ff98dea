#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "formats/pt2/program.hpp"

namespace accel::detail {

/// Holds a call's tensors to what an exported program assumes about them. A graph has only the path
/// that its example took, so on other inputs it could silently compute something else.
///
/// An export assumes that no dynamic size is 0 or 1. Its graph nearly always works for those too,
/// so they are allowed.
class InputCheck {
 public:
  explicit InputCheck(const ExportedProgram& program);

  /// The inputs that the user gives, in order.
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  /// Throws `Error` that names the input and what it should be.
  void require_fit(std::span<const at::Tensor> tensors) const;

 private:
  struct Guard {
    std::string text;
    Expression condition;
  };

  [[nodiscard]] std::optional<size_t> find_input(const Expression::Variable& size) const;
  void require_sizes(std::span<const at::Tensor> tensors) const;
  void require_guards(std::span<const at::Tensor> tensors) const;

  std::vector<ProgramInput> inputs_;
  std::vector<std::string> names_;
  std::map<std::string, std::pair<int64_t, int64_t>> ranges_;
  std::vector<Guard> guards_;
};

}  // namespace accel::detail
