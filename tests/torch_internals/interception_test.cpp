#include <thread>

#include "support/checks.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/empty_tensors.hpp"
#include "torch_internals/interception.hpp"

namespace accel::tests {
namespace {

using namespace detail;

using OperatorNames = std::vector<std::string>;

class Spy final : public Interceptor {
 public:
  explicit Spy(std::function<void(Operation&)> work) : work_(std::move(work)) {}
  void handle(Operation& operation) override { work_(operation); }

 private:
  std::function<void(Operation&)> work_;
};

Spy list_into(OperatorNames& names, const std::string& prefix = {}) {
  return Spy([&names, prefix](Operation& operation) {
    names.push_back(prefix + std::string(operation.name()));
    operation.proceed();
  });
}

bool has_interception_key(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::DeferredInit);
}

TEST(Interceptor, SeesItsThreadsOutermostOperatorsWhileItLives) {
  const auto square = at::ones({2, 2});
  OperatorNames names;
  {
    const Spy spy = list_into(names);
    at::linear(square, at::zeros({2, 2}));
    std::thread([&] { square.sin(); }).join();
    const WithoutInterceptors hidden;
    square.cos();
  }
  square.tan();
  EXPECT_EQ(names, (OperatorNames{"aten::zeros", "aten::linear"}));
  EXPECT_FALSE(c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::DeferredInit));
}

TEST(Interceptor, SitsAboveAutocastAndAutograd) {
  const auto weight = at::ones({2, 2}).requires_grad_();
  const AutocastScope autocast({.enabled = true});
  int calls = 0;
  const Spy spy([&](Operation& operation) {
    ++calls;
    EXPECT_TRUE(operation.is_autocast());
    EXPECT_TRUE(operation.arguments()[0].toTensor().is_same(weight));
    operation.proceed();
    const at::Tensor& result = operation.results()[0].toTensor();
    EXPECT_EQ(result.scalar_type(), at::kBFloat16);
    EXPECT_TRUE(result.grad_fn());
  });
  weight.mm(weight);
  EXPECT_EQ(calls, 1);
}

TEST(Interceptor, ComesBeforeOlderOnesAndStaysAfterAnError) {
  const auto value = at::ones({2});
  OperatorNames names;
  const Spy older = list_into(names, "older ");
  const Spy newer = list_into(names, "newer ");
  EXPECT_THROW(value.mm(value), c10::Error);
  value.neg();
  EXPECT_EQ(names, (OperatorNames{"newer aten::mm", "older aten::mm", "newer aten::neg",
                                  "older aten::neg"}));
}

TEST(Interceptor, CanAnswerInPlaceOfTheKernel) {
  const auto value = at::ones({2});
  const auto answer = at::zeros({3});
  const Spy spy([&](Operation& operation) { operation.answer(answer); });
  EXPECT_TRUE(value.add(value).is_same(answer));
}

TEST(Operation, TellsWhichArgumentsItWritesAlsoWhereTheSchemaDoesNot) {
  const auto input = at::rand({4, 2});
  const auto mean = at::zeros({2});
  const auto variance = at::ones({2});
  OperatorNames written;
  const Spy spy([&](Operation& operation) {
    const auto& declared = operation.handle().schema().arguments();
    for (size_t index = 0; index < declared.size(); ++index) {
      if (operation.writes(index)) written.push_back(declared[index].name());
    }
    operation.proceed();
  });
  mean.add_(variance);
  for (const bool training : {false, true})
    at::batch_norm(input, {}, {}, mean, variance, training, 0.1, 1e-5, false);
  EXPECT_EQ(written, (OperatorNames{"self", "running_mean", "running_var"}));
}

TEST(Operation, TellsViewsAndCompositeOperatorsFromTheRest) {
  const auto square = at::ones({2, 2});
  OperatorNames without_data;
  OperatorNames composite;
  const Spy spy([&](Operation& operation) {
    if (operation.needs_no_data()) without_data.emplace_back(operation.name());
    if (operation.is_composite()) composite.emplace_back(operation.name());
    operation.proceed();
  });
  square.t();
  square.t_();
  square.mul_(square);
  square.matmul(square);
  EXPECT_EQ(without_data, (OperatorNames{"aten::t", "aten::t_"}));
  EXPECT_EQ(composite, OperatorNames{"aten::matmul"});
}

TEST(SetIntercepted, ReachesLaterViewsButNotClonesResultsOrGradients) {
  const auto weight = at::ones({2, 2}).requires_grad_();
  set_intercepted(weight, true);
  EXPECT_TRUE(has_interception_key(weight));
  EXPECT_TRUE(has_interception_key(weight.t()));
  EXPECT_TRUE(has_interception_key(weight.view({4})));
  EXPECT_TRUE(has_interception_key(weight.detach()));
  EXPECT_FALSE(has_interception_key(weight.clone()));
  const auto loss = weight.square().sum();
  loss.backward();
  EXPECT_FALSE(has_interception_key(loss));
  EXPECT_FALSE(has_interception_key(weight.grad()));
}

TEST(SetIntercepted, IsUndoneByItselfAndBySetData) {
  const auto weight = at::ones({2});
  const auto plain_keys = weight.key_set();
  set_intercepted(weight, true);
  EXPECT_NE(weight.key_set(), plain_keys);
  set_intercepted(weight, false);
  EXPECT_EQ(weight.key_set(), plain_keys);
  set_intercepted(weight, true);
  weight.set_data(at::zeros({2}));
  EXPECT_FALSE(has_interception_key(weight));
}

TEST(EmptyBatchMode, InfersSizesAndMakesReductionsZeroOnlyWhileItLives) {
  const auto batch = at::empty({0, 3, 4});
  {
    const EmptyBatchMode mode;
    EXPECT_EQ(batch.view({0, -1}).size(1), 12);
    EXPECT_EQ(batch.mean().item<float>(), 0);
    EXPECT_EQ(batch.max().item<float>(), 0);
    EXPECT_EQ((batch.sum() / batch.sum()).item<float>(), 0);
    EXPECT_TRUE(refuses([&] { batch.select(0, 0); }, {"aten::select", "even_batches"}));
  }
  EXPECT_THROW(batch.view({0, -1}), c10::Error);
  EXPECT_TRUE(batch.mean().isnan().item<bool>());
}

}  // namespace
}  // namespace accel::tests
