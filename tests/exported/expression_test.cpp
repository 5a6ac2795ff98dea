#include "formats/pt2/expression.hpp"

#include <random>

#include "support/checks.hpp"

namespace accel::tests {
namespace {

using detail::Expression;

// Symbols are 7, and an input's dim is 10 more than its number.
double value_of_text(const std::string& text) {
  const auto parsed = Expression::parse(text);
  if (!parsed) throw std::invalid_argument(text);
  return detail::as_real(parsed->evaluate(
      [](const Expression::Variable& variable) { return variable.dim ? 10 + *variable.dim : 7; }));
}

TEST(SizeExpressions, FollowPython) {
  for (const auto& [text, value] :
       std::map<std::string, double>{{"1 + 2*3 - 4 - 1", 2},
                                     {"(-7) // 2", -4},
                                     {"-7 % 3", 2},
                                     {"7 % (-3)", -2},
                                     {"-2**2", -4},
                                     {"2**3**2", 512},
                                     {"7 / 2", 3.5},
                                     {"math.ceil(7 / 2.0)", 4},
                                     {"not 1 == 2 and 3 <= 3", 1},
                                     {"1 == 1 or 1 // 0", 1},
                                     {"torch.sym_max(1, L['x'].size()[1] // 2) != 1", 1},
                                     {"Add(Mul(Integer(2), Symbol('s0', positive=True, "
                                      "integer=True)), Integer(-1), Integer(3))",
                                      16}}) {
    EXPECT_EQ(value_of_text(text), value) << text;
  }
  EXPECT_TRUE(refuses([] { value_of_text("2**64"); }, {"overflows"}));
  EXPECT_TRUE(refuses([] { value_of_text("1 % 0"); }, {"zero"}));
  for (const char* text : {"", "1 +", "(1", "open('file')", "L['x']", "1 2"})
    EXPECT_FALSE(Expression::parse(text)) << text;
}

TEST(SizeExpressions, NameANestedInputAsItsGraphDoes) {
  std::string name;
  Expression::parse("L['batch']['Image'][0].pixels.size()[2]")
      .value_or(Expression())
      .for_each_variable([&](const auto& variable) { name = variable.name; });
  EXPECT_EQ(name, "batch_image_0_pixels");
}

TEST(SizeExpressions, KeepTheRuleOfFlooredDivisionForDrawnNumbers) {
  std::mt19937 random(0);  // NOLINT(*-msc*, *-random-generator-seed): a test must repeat.
  std::uniform_int_distribution<int64_t> draw(-50, 50);
  for (int round = 0; round < 500; ++round) {
    const int64_t left = draw(random);
    const int64_t right = draw(random) | 1;
    const double quotient = std::floor(static_cast<double>(left) / static_cast<double>(right));
    EXPECT_EQ(value_of_text(fmt::format("({}) // ({})", left, right)), quotient);
    EXPECT_EQ(value_of_text(fmt::format("({0}) // ({1}) * ({1}) + ({0}) % ({1})", left, right)),
              left);
  }
}

}  // namespace
}  // namespace accel::tests
