#include "rewrite/rewrite.hpp"

#include "support/checks.hpp"

namespace accel::tests {
namespace {

using detail::HookedCall;
using detail::Rewrite;
using detail::Rewrites;
using detail::RewriteScope;

// Adds a number to the result of `erf`, and then doubles it.
class Shift final : public Rewrite {
 public:
  Shift(Phase phase, double amount) : phase_(phase), amount_(amount) {}
  [[nodiscard]] Phase phase() const override { return phase_; }
  [[nodiscard]] std::vector<std::string> operators() const override { return {"erf"}; }
  void apply(const HookedCall& call, c10::function_ref<void()> next) const override {
    next();
    call.result() = 2 * (call.result().toTensor() + amount_);
  }

 private:
  Phase phase_;
  double amount_;
};

// Answers `erf(x)` by `erf(-x)`, which it calls itself.
struct Mirror final : Rewrite {
  [[nodiscard]] Phase phase() const override { return Phase::Exchange; }
  [[nodiscard]] std::vector<std::string> operators() const override { return {"erf"}; }
  void apply(const HookedCall& call, c10::function_ref<void()> /*next*/) const override {
    call.answer(call.arguments()[0].toTensor().neg().erf());
  }
};

struct CountNorms final : Rewrite {
  [[nodiscard]] Phase phase() const override { return Phase::Exchange; }
  [[nodiscard]] std::vector<std::string> operators() const override {
    return {"batch_norm", "instance_norm"};
  }
  void apply(const HookedCall& call, c10::function_ref<void()> next) const override {
    seen.push_back(call.handle().schema().name());
    next();
  }
  mutable std::vector<std::string> seen;
};

std::shared_ptr<Rewrites> list_of(std::vector<std::shared_ptr<const Rewrite>> rewrites) {
  return std::make_shared<Rewrites>(std::move(rewrites));
}

TEST(Rewrites, ApplyInTheOrderOfTheirPhasesAndOnlyInsideTheirScope) {
  const auto x = at::full({}, 0.3, at::kDouble);
  {
    const RewriteScope scope(list_of({std::make_shared<Shift>(Rewrite::Phase::NumberFormat, 1),
                                      std::make_shared<Shift>(Rewrite::Phase::Exchange, 10)}));
    EXPECT_DOUBLE_EQ(x.erf().item<double>(), 2 * ((2 * (std::erf(0.3) + 1)) + 10));
    const RewriteScope another_model(list_of({}));
    EXPECT_DOUBLE_EQ(x.erf().item<double>(), std::erf(0.3));
  }
  EXPECT_DOUBLE_EQ(x.erf().item<double>(), std::erf(0.3));
}

TEST(Rewrites, PassTheirOwnCallsToLaterRewritesOnly) {
  const RewriteScope scope(list_of(
      {std::make_shared<Mirror>(), std::make_shared<Shift>(Rewrite::Phase::NumberFormat, 1)}));
  EXPECT_DOUBLE_EQ(at::full({}, 0.3, at::kDouble).erf().item<double>(), 2 * (std::erf(-0.3) + 1));
}

TEST(Rewrites, AreReplayedByRecomputationAfterTheirScopeHasEnded) {
  const auto gradient_of = [](bool recomputes) {
    const auto x = at::linspace(-1, 1, 5, at::kDouble).requires_grad_();
    const auto region = [](const at::Tensor& input) { return input.erf().square(); };
    at::Tensor loss;
    {
      const RewriteScope scope(list_of({std::make_shared<Shift>(Rewrite::Phase::NumberFormat, 1)}));
      loss = (recomputes ? checkpoint(region, x) : region(x)).sum();
    }
    loss.backward();
    return x.grad();
  };
  const auto x = at::linspace(-1, 1, 5, at::kDouble).requires_grad_();
  (2 * (x.erf() + 1)).square().sum().backward();
  EXPECT_TRUE(close(gradient_of(/*recomputes=*/false), x.grad(), 0));
  EXPECT_TRUE(close(gradient_of(/*recomputes=*/true), x.grad(), 0));
}

TEST(Rewrites, SeeBatchNormAlsoInInferenceModeButNotInsideInstanceNorm) {
  const auto counter = std::make_shared<CountNorms>();
  const auto x = at::randn({4, 3, 2});
  const auto normalise = [&] { return at::batch_norm(x, {}, {}, {}, {}, true, 0.1, 1e-5, false); };
  const auto expected = normalise();
  const RewriteScope scope(list_of({counter}));
  at::instance_norm(x, {}, {}, {}, {}, true, 0.1, 1e-5, false);
  EXPECT_TRUE(close(normalise(), expected, 0));
  const c10::InferenceMode inference;
  EXPECT_TRUE(close(normalise(), expected, 0));
  EXPECT_EQ(counter->seen, (std::vector<std::string>{"aten::instance_norm", "aten::batch_norm",
                                                     "aten::batch_norm"}));
}

}  // namespace
}  // namespace accel::tests
