#include "formats/pt2/numbers.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <map>

#include "base/report.hpp"

namespace accel::detail {
namespace {

using Operands = std::span<const SizeValue>;

[[noreturn]] void fail_on_overflow() { fail("a size overflows, or is divided by zero"); }

int64_t truncated(double real) {
  if (!(std::abs(real) < 0x1p63)) fail_on_overflow();
  return static_cast<int64_t>(real);
}

int64_t as_whole(const SizeValue& number) {
  const auto* whole = std::get_if<int64_t>(&number);
  return whole != nullptr ? *whole : truncated(as_real(number));
}

bool are_whole(Operands operands) {
  return std::ranges::none_of(operands,
                              [](auto one) { return std::holds_alternative<double>(one); });
}

int64_t product(int64_t left, int64_t right) {
  int64_t result = 0;
  if (__builtin_mul_overflow(left, right, &result)) fail_on_overflow();
  return result;
}

int64_t total(int64_t left, int64_t right) {
  int64_t result = 0;
  if (__builtin_add_overflow(left, right, &result)) fail_on_overflow();
  return result;
}

int64_t floor_quotient(int64_t left, int64_t right) {
  if (right == 0) fail_on_overflow();
  if (right == -1) return product(left, -1);
  return (left / right) - (left % right != 0 && (left < 0) != (right < 0) ? 1 : 0);
}

int64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0) fail_on_overflow();
  if (exponent == 0) return 1;
  const int64_t half = power(base, exponent / 2);
  return product(product(half, half), exponent % 2 == 1 ? base : 1);
}

struct Function {
  size_t operands = 0;
  std::function<SizeValue(Operands)> apply;
};

// Integers stay integers, as in Python.
template <typename Whole, typename Real>
Function binary(Whole whole, Real real) {
  return {2, [=](Operands x) -> SizeValue {
            if (are_whole(x)) return whole(as_whole(x[0]), as_whole(x[1]));
            return real(as_real(x[0]), as_real(x[1]));
          }};
}

template <typename Both>
Function binary(Both both) {
  return binary(both, both);
}

template <typename Bits>
Function bitwise(Bits bits) {
  return {2, [=](Operands x) -> SizeValue {
            const int64_t result = bits(as_whole(x[0]), as_whole(x[1]));
            if (x[0].index() == 0 && x[1].index() == 0) return result != 0;
            return result;
          }};
}

Function rounding(double (*round)(double)) {
  return {1, [=](Operands x) -> SizeValue {
            return are_whole(x) ? as_whole(x[0]) : truncated(round(as_real(x[0])));
          }};
}

std::map<std::string_view, Function> list_functions() {
  const auto real_quotient = [](double left, double right) { return std::floor(left / right); };
  std::map<std::string_view, Function> all{
      {"add", binary(total, std::plus())},
      {"sub", binary([](auto a, auto b) { return total(a, product(b, -1)); }, std::minus())},
      {"mul", binary(product, std::multiplies())},
      {"floordiv", binary(floor_quotient, real_quotient)},
      {"mod", binary([](auto a,
                        auto b) { return total(a, product(product(floor_quotient(a, b), b), -1)); },
                     [=](auto a, auto b) { return a - (real_quotient(a, b) * b); })},
      {"truediv", binary([](auto a, auto b) { return as_real(a) / as_real(b); })},
      {"eq", binary(std::equal_to())},
      {"ne", binary(std::not_equal_to())},
      {"lt", binary(std::less())},
      {"le", binary(std::less_equal())},
      {"gt", binary(std::greater())},
      {"ge", binary(std::greater_equal())},
      {"max", binary([](auto a, auto b) { return std::max(a, b); })},
      {"min", binary([](auto a, auto b) { return std::min(a, b); })},
      {"and_", bitwise(std::bit_and())},
      {"or_", bitwise(std::bit_or())},
      {"lshift", bitwise([](auto a, auto b) { return product(a, power(2, b)); })},
      {"rshift", bitwise([](auto a, auto b) { return floor_quotient(a, power(2, b)); })},
      {"trunc", rounding(std::trunc)},
      {"int", rounding(std::trunc)},
      {"floor", rounding(std::floor)},
      {"ceil", rounding(std::ceil)},
      {"round", rounding(std::nearbyint)},
      {"pos", {1, [](Operands x) { return x[0]; }}},
      {"not", {1, [](Operands x) -> SizeValue { return as_real(x[0]) == 0; }}},
      {"float", {1, [](Operands x) -> SizeValue { return as_real(x[0]); }}},
      {"sqrt", {1, [](Operands x) -> SizeValue { return std::sqrt(as_real(x[0])); }}},
      {"ite", {3, [](Operands x) { return x[as_real(x[0]) != 0 ? 1 : 2]; }}},
  };
  all["neg"] = {
      1, [](Operands x) { return calculate("mul", std::array{x[0], SizeValue(int64_t{-1})}); }};
  all["abs"] = {1, [](Operands x) { return as_real(x[0]) < 0 ? calculate("neg", x) : x[0]; }};
  all["pow"] = {2, [](Operands x) -> SizeValue {
                  if (are_whole(x) && as_whole(x[1]) >= 0)
                    return power(as_whole(x[0]), as_whole(x[1]));
                  return std::pow(as_real(x[0]), as_real(x[1]));
                }};
  return all;
}

// PyTorch has its own twin of several functions, such as sym_max for max.
const Function* find_function(std::string_view name) {
  static const auto all = list_functions();
  for (const std::string_view prefix : {"_sym_", "sym_"}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  const auto found = all.find(name);
  return found != all.end() ? &found->second : nullptr;
}

}  // namespace

double as_real(const SizeValue& number) {
  return std::visit([](auto held) { return static_cast<double>(held); }, number);
}

bool is_arithmetic(std::string_view function) { return find_function(function) != nullptr; }

SizeValue calculate(std::string_view function, std::span<const SizeValue> operands) {
  const Function* found = find_function(function);
  if (found == nullptr || found->operands != operands.size())
    fail("there is no function {} of {} numbers", function, operands.size());
  return found->apply(operands);
}

}  // namespace accel::detail
