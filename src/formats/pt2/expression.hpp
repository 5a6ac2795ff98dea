#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "formats/pt2/numbers.hpp"

namespace accel::detail {

/// A formula over sizes, which is parsed and never run as code. Exported programs have two
/// notations: SymPy's for sizes, as in `Mul(Integer(2), Symbol('s0'))`, and Python's for their
/// assumptions, as in `L['x'].size()[1] % 4 == 0`.
struct Expression {
  /// A symbol such as "s0", or an input and one of its dims.
  struct Variable {
    /// For `L['batch']['image']` that is "batch_image", as the graph names its inputs.
    std::string name;
    std::optional<int64_t> dim{};
  };
  using Lookup = std::function<int64_t(const Variable&)>;

  /// Returns nothing for text that it does not understand.
  static std::optional<Expression> parse(std::string_view text);

  /// Throws `Error` as `calculate` does.
  [[nodiscard]] SizeValue evaluate(const Lookup& value_of) const;
  void for_each_variable(const std::function<void(const Variable&)>& visit) const;

  /// A constant, a variable, or the name of a function of `operands`.
  std::variant<SizeValue, Variable, std::string> head;
  std::vector<Expression> operands{};
};

}  // namespace accel::detail
