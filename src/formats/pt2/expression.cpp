#include "formats/pt2/expression.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "base/text.hpp"

namespace accel::detail {
namespace {

// This also bounds the depth of recursion.
constexpr size_t longest_expression = 4096;

struct NotUnderstood : std::exception {};

struct Infix {
  std::string_view sign;
  std::string_view function;
  int binding;
};

// A sign comes before any that it begins with.
constexpr int power_binding = 7;
constexpr auto infixes = std::to_array<Infix>({
    {"or", "or", 1},
    {"and", "and", 2},
    {"==", "eq", 3},
    {"!=", "ne", 3},
    {"<=", "le", 3},
    {">=", "ge", 3},
    {"<", "lt", 3},
    {">", "gt", 3},
    {"+", "add", 4},
    {"-", "sub", 4},
    {"**", "pow", power_binding},
    {"*", "mul", 5},
    {"//", "floordiv", 5},
    {"/", "truediv", 5},
    {"%", "mod", 5},
});

class ExpressionParser {
 public:
  explicit ExpressionParser(std::string_view text) : rest_(text) {}

  Expression parse_all() {
    Expression all = parse(0);
    if (!trim(rest_).empty()) throw NotUnderstood();
    return all;
  }

 private:
  static Expression call(std::string_view function, Expression first) {
    Expression result{.head = std::string(function)};
    result.operands.push_back(std::move(first));
    return result;
  }
  static Expression call(std::string_view function, Expression left, Expression right) {
    Expression result = call(function, std::move(left));
    result.operands.push_back(std::move(right));
    return result;
  }

  bool take(std::string_view sign) {
    rest_ = trim(rest_);
    if (!rest_.starts_with(sign)) return false;
    rest_.remove_prefix(sign.size());
    return true;
  }
  void expect(std::string_view sign) {
    if (!take(sign)) throw NotUnderstood();
  }
  std::string_view take_until(size_t end) {
    const auto taken = rest_.substr(0, end);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  std::string_view take_word() {
    constexpr std::string_view letters =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.";
    rest_ = trim(rest_);
    return take_until(rest_.find_first_not_of(letters));
  }
  // A quoted text or a number, up to and with the closing bracket.
  std::string take_key(char bracket) {
    const bool is_quoted = take("'");
    const std::string key(take_until(rest_.find(is_quoted ? '\'' : bracket)));
    take_until(rest_.find(bracket));
    expect({&bracket, 1});
    return key;
  }

  Expression parse(int least_binding) {
    Expression left = parse_prefixed();
    for (;;) {
      const auto* const infix = std::ranges::find_if(
          infixes, [&](const Infix& one) { return trim(rest_).starts_with(one.sign); });
      if (infix == infixes.end() || infix->binding <= least_binding) return left;
      expect(infix->sign);
      const bool binds_rightwards = infix->binding == power_binding;
      left = call(infix->function, std::move(left),
                  parse(infix->binding - (binds_rightwards ? 1 : 0)));
    }
  }

  Expression parse_prefixed() {
    if (take("not ")) return call("not", parse(2));
    if (take("-")) return call("neg", parse(power_binding - 1));
    if (take("(")) {
      Expression inner = parse(0);
      expect(")");
      return inner;
    }
    const std::string_view word = take_word();
    if (const auto whole = parse_integer(word)) return {.head = SizeValue(*whole)};
    if (const auto real = parse_number(word)) return {.head = SizeValue(*real)};
    if (word == "True" || word == "False") return {.head = SizeValue(word == "True")};
    if (word == "L") return parse_input_size();
    expect("(");
    if (word == "Symbol") return {.head = Expression::Variable{.name = take_key(')')}};
    return parse_call(word.substr(word.rfind('.') + 1));
  }

  Expression parse_input_size() {
    std::string name;
    while (take("[")) name += (name.empty() ? "" : "_") + take_key(']');
    for (std::string_view word = take_word();; word = take_word()) {
      const bool is_last = word.ends_with(".size");
      std::string members(word.substr(0, word.size() - (is_last ? 5 : 0)));
      std::ranges::replace(members, '.', '_');
      name += members;
      if (is_last) break;
      expect("[");
      name += '_' + take_key(']');
    }
    expect("()[");
    const auto dim = parse_integer(take_key(']'));
    if (!dim) throw NotUnderstood();
    return {.head = Expression::Variable{.name = lower_case(name), .dim = dim}};
  }

  // SymPy's sums, products and extremes take any number of operands.
  Expression parse_call(std::string_view name) {
    static const std::map<std::string, std::string> twins{{"integer", "pos"}, {"pythonmod", "mod"}};
    std::string function = lower_case(name);
    if (twins.contains(function)) function = twins.at(function);
    if (!is_arithmetic(function)) throw NotUnderstood();
    Expression result = call(function, parse(0));
    while (take(",")) {
      if (result.operands.size() == 2 && !function.ends_with("ite"))
        result = call(function, std::move(result));
      result.operands.push_back(parse(0));
    }
    expect(")");
    return result;
  }

  std::string_view rest_;
};

}  // namespace

std::optional<Expression> Expression::parse(std::string_view text) try {
  if (text.size() > longest_expression) return std::nullopt;
  return ExpressionParser(text).parse_all();
} catch (const NotUnderstood&) {
  return std::nullopt;
}

SizeValue Expression::evaluate(const Lookup& value_of) const {
  if (const auto* constant = std::get_if<SizeValue>(&head)) return *constant;
  if (const auto* variable = std::get_if<Variable>(&head)) return value_of(*variable);
  const auto& function = std::get<std::string>(head);
  if (function == "and" || function == "or") {
    const SizeValue first = operands[0].evaluate(value_of);
    return (as_real(first) != 0) == (function == "or") ? first : operands[1].evaluate(value_of);
  }
  std::vector<SizeValue> numbers;
  numbers.reserve(operands.size());
  for (const Expression& operand : operands) numbers.push_back(operand.evaluate(value_of));
  return calculate(function, numbers);
}

void Expression::for_each_variable(const std::function<void(const Variable&)>& visit) const {
  if (const auto* variable = std::get_if<Variable>(&head)) visit(*variable);
  for (const Expression& operand : operands) operand.for_each_variable(visit);
}

}  // namespace accel::detail
