#include "support/checks.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/low_precision.hpp"

namespace accel::tests {
namespace {

using namespace detail;

using Readers = LowPrecisionForm::Readers;

at::ScalarType dtype_of_a_product() { return at::ones({1, 1}).mm(at::ones({1, 1})).scalar_type(); }

TEST(AutocastScope, SetsTheDtypeOfProductsAndMayEndOutOfOrder) {
  std::optional<AutocastScope> first(std::in_place, AutocastState{.enabled = true});
  EXPECT_EQ(dtype_of_a_product(), at::kBFloat16);
  {
    const AutocastScope second({.enabled = true, .dtype = at::kHalf});
    first.reset();
    EXPECT_EQ(dtype_of_a_product(), at::kHalf);
    const auto plain = suspend_autocast(at::kCPU);
    EXPECT_EQ(dtype_of_a_product(), at::kFloat);
  }
  EXPECT_EQ(dtype_of_a_product(), at::kFloat);
}

TEST(AutocastScope, KeepsACastWeightOnlyIfItCachesAndUntilThatIsForgotten) {
  for (const bool caches : {false, true}) {
    const auto weight = at::ones({1, 1}).requires_grad_();
    const auto product = [&] { return at::ones({1, 1}).mm(weight).item<float>(); };
    const AutocastScope scope({.enabled = true, .caches = caches});
    product();
    weight.detach().fill_(2);
    EXPECT_EQ(product(), caches ? 1 : 2);
    forget_cast_weights();
    EXPECT_EQ(product(), 2);
  }
}

// The rounded values differ from the weight's, to show which of the two an operator has read.
TEST(LowPrecisionForm, AnswersAutocastsCastButNotTheProgramsOwn) {
  const auto weight = at::ones({1, 2}).requires_grad_();
  const auto input = at::ones({1, 2});
  const LowPrecisionForm form(weight, at::kBFloat16, Readers::Autocast,
                              at::full({1, 2}, 5, at::kBFloat16));
  EXPECT_EQ(input.mm(weight.t()).item<float>(), 2);
  at::Tensor output;
  {
    const AutocastScope autocast({.enabled = true});
    output = input.mm(weight.t());
    EXPECT_EQ(numbers_of(weight.to(at::kBFloat16)), (Numbers{1, 1}));
  }
  EXPECT_EQ(output.item<float>(), 10);
  output.backward();
  EXPECT_EQ(weight.grad().scalar_type(), at::kFloat);
  EXPECT_EQ(numbers_of(weight.grad()), (Numbers{1, 1}));
}

TEST(LowPrecisionForm, AlsoServesEmbeddingsAndSixteenBitOperandsIfMostReadIt) {
  for (const auto readers : {Readers::Autocast, Readers::Most}) {
    const auto weight = at::ones({2, 2});
    const LowPrecisionForm form(weight, at::kBFloat16, readers);
    const AutocastScope autocast({.enabled = true});
    const auto expected = readers == Readers::Most ? at::kBFloat16 : at::kFloat;
    EXPECT_EQ(at::embedding(weight, at::zeros({1}, at::kLong)).scalar_type(), expected);
    EXPECT_EQ((weight * at::ones({2}, at::kBFloat16)).scalar_type(), expected);
    EXPECT_EQ((weight * at::ones({2})).scalar_type(), at::kFloat);
  }
}

}  // namespace
}  // namespace accel::tests
