#include "exported/input_check.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "graph/operators.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using Variable = Expression::Variable;

// A symbol's size, and the input's dim that has given it.
struct Binding {
  int64_t size = 0;
  std::string source;
};
using Bindings = std::map<std::string, Binding>;

std::string describe_expected(const ProgramInput& input) {
  std::vector<std::string> sizes;
  for (const Expression& size : input.sizes) {
    const auto* fixed = std::get_if<SizeValue>(&size.head);
    sizes.push_back(fixed != nullptr ? fmt::format("{:.0f}", as_real(*fixed)) : "*");
  }
  return fmt::format("{}[{}]", input.dtype, fmt::join(sizes, ", "));
}

[[noreturn]] void refuse_input(const ProgramInput& input, const at::Tensor& tensor,
                               std::string_view reason) {
  fail("the exported model's input {} is {}, but it takes {}{}", printable(input.name),
       describe(tensor), describe_expected(input), reason);
}

// Autocast and `to` change which floating type a model takes.
void require_kind(const ProgramInput& input, const at::Tensor& tensor) {
  if (!tensor.defined()) fail("the exported model's input {} is undefined", printable(input.name));
  if (input.kind == ProgramInput::Kind::UserInteger) {
    if (tensor.numel() == 1 && at::isIntegralType(tensor.scalar_type(), false)) return;
    fail("the exported model's input {} is {}, but it takes one integer", printable(input.name),
         describe(tensor));
  }
  const at::ScalarType dtype = dtype_named(input.dtype);
  const auto is_index = [](at::ScalarType type) { return type == at::kInt || type == at::kLong; };
  const bool is_alike = (at::isFloatingType(dtype) && tensor.is_floating_point()) ||
                        (is_index(dtype) && is_index(tensor.scalar_type())) ||
                        dtype == tensor.scalar_type();
  if (!is_alike || tensor.dim() != std::ssize(input.sizes)) refuse_input(input, tensor, "");
}

// An export derives a size from at most one symbol, as `factor * symbol + offset`.
void bind_symbol(const Expression& formula, Binding found, Bindings& bindings) {
  formula.for_each_variable([&](const Variable& symbol) {
    if (bindings.contains(symbol.name)) return;
    const auto with = [&](int64_t size) {
      return as_real(formula.evaluate([&](const Variable& /*symbol*/) { return size; }));
    };
    const double factor = with(3) - with(2);
    if (factor <= 0) return;
    found.size = 2 + std::llround((static_cast<double>(found.size) - with(2)) / factor);
    bindings[symbol.name] = found;
  });
}

}  // namespace

InputCheck::InputCheck(const ExportedProgram& program) : ranges_(program.ranges) {
  using enum ProgramInput::Kind;
  for (const ProgramInput& input : program.inputs) {
    if (input.kind != UserTensor && input.kind != UserInteger) continue;
    inputs_.push_back(input);
    names_.push_back(input.name);
  }
  OneTimeWarning about_guards;
  for (const std::string& text : program.guards) {
    // An operator takes any strides, and a `view` that cannot says so. A constant is built in.
    if (text.find(".size()") == std::string::npos || text.find(".stride()") != std::string::npos)
      continue;
    auto condition = Expression::parse(text);
    bool is_known = condition.has_value();
    if (condition)
      condition->for_each_variable(
          [&](const Variable& size) { is_known = is_known && find_input(size); });
    if (condition && is_known) {
      guards_.push_back({.text = text, .condition = std::move(*condition)});
    } else {
      about_guards(
          fmt::format("an exported model assumes {}, which accel cannot check", printable(text)));
    }
  }
}

// The graph leaves "kwargs" out of the name of an input that came through `**kwargs`.
std::optional<size_t> InputCheck::find_input(const Variable& size) const {
  for (std::string_view name = size.name;; name.remove_prefix(name.find('_') + 1)) {
    const auto index = static_cast<size_t>(std::ranges::find(names_, name) - names_.begin());
    if (index < names_.size() && size.dim >= 0 && size.dim < std::ssize(inputs_[index].sizes))
      return index;
    if (name.find('_') == std::string_view::npos) return std::nullopt;
  }
}

void InputCheck::require_fit(std::span<const at::Tensor> tensors) const {
  if (tensors.size() != inputs_.size()) {
    fail("the exported model takes {} input(s), but was given {}. They are: {}", inputs_.size(),
         tensors.size(), printable(fmt::format("{}", fmt::join(names_, ", "))));
  }
  for (size_t index = 0; index < inputs_.size(); ++index)
    require_kind(inputs_[index], tensors[index]);
  require_sizes(tensors);
  require_guards(tensors);
}

void InputCheck::require_sizes(std::span<const at::Tensor> tensors) const {
  Bindings bindings;
  const auto for_each_dim = [&](const auto& visit) {
    for (size_t index = 0; index < inputs_.size(); ++index) {
      for (int64_t dim = 0; dim < std::ssize(inputs_[index].sizes); ++dim)
        visit(inputs_[index], tensors[index], dim, inputs_[index].sizes[dim]);
    }
  };
  for (const bool takes_formulas : {false, true}) {
    for_each_dim(
        [&](const auto& input, const auto& tensor, int64_t dim, const Expression& formula) {
          if (formula.operands.empty() == takes_formulas) return;
          bind_symbol(formula, {tensor.size(dim), fmt::format("dim {} of {}", dim, input.name)},
                      bindings);
        });
  }
  for_each_dim([&](const auto& input, const auto& tensor, int64_t dim, const Expression& formula) {
    std::string reason = ". To vary a size, export with dynamic_shapes.";
    const SizeValue expected = formula.evaluate([&](const Variable& symbol) {
      const Binding& binding = bindings[symbol.name];
      const auto range = ranges_.find(symbol.name);
      if (range != ranges_.end()) {
        const auto [least, most] = range->second;
        if (binding.size > most)
          refuse_input(input, tensor,
                       fmt::format(", and dim {} is too large: the limit is {}", dim, most));
        if (binding.size < least && least > 2 && binding.size > 0)
          refuse_input(input, tensor,
                       fmt::format(", and dim {} is too small: the least is {}", dim, least));
      }
      reason = fmt::format(", and dim {} must go with {}", dim, printable(binding.source));
      return binding.size;
    });
    if (as_real(expected) != static_cast<double>(tensor.size(dim)))
      refuse_input(input, tensor, reason);
  });
}

void InputCheck::require_guards(std::span<const at::Tensor> tensors) const {
  for (const Guard& guard : guards_) {
    const auto holds = [&](std::optional<int64_t> in_place_of_small) {
      const auto size_of = [&](const Variable& size) {
        const int64_t given = tensors[find_input(size).value_or(0)].size(size.dim.value_or(0));
        return given < 2 ? in_place_of_small.value_or(given) : given;
      };
      return as_real(guard.condition.evaluate(size_of)) != 0;
    };
    // An export assumes everywhere that no size is 1. A guard that says only this holds for 2
    // and 3.
    if (holds({}) || (holds(2) && holds(3))) continue;
    std::vector<std::string> given;
    given.reserve(tensors.size());
    for (size_t index = 0; index < tensors.size(); ++index)
      given.push_back(fmt::format("{} is {}", printable(names_[index]), describe(tensors[index])));
    fail(
        "the model was exported under the assumption {}, but {}. Export it with inputs like these.",
        printable(guard.text), fmt::join(given, " and "));
  }
}

}  // namespace accel::detail
