#include "torch_internals/kernels.hpp"
#include "support/checks.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::tests {
namespace {

using namespace detail;

// Three steps of the fused kernel against LibTorch's own optimizer.
template <typename Optimizer, typename Options>
void expect_fused_like(const Options& options, size_t states) {
  const auto plain = at::linspace(-1, 1, 37, at::kDouble).requires_grad_();
  Optimizer optimizer({plain}, options);
  const auto fused = plain.detach().clone();
  FusedOperands operands{.weights = {fused}, .gradients = {}, .state = {}};
  for (size_t kind = 0; kind < states; ++kind) operands.state.at(kind) = {at::zeros_like(fused)};
  for (int64_t step = 1; step <= 3; ++step) {
    plain.mutable_grad() = at::linspace(step, -2, 37, at::kDouble).cos();
    operands.gradients = {plain.grad().clone()};
    optimizer.step();
    fused_update(options, operands, step);
  }
  EXPECT_TRUE(close(fused, plain));
}

TEST(FusedKernels, StepAsLibTorchsOptimizersDo) {
  using namespace torch::optim;
  expect_fused_like<SGD>(SGDOptions(0.1).weight_decay(0.1), 0);
  expect_fused_like<SGD>(SGDOptions(0.1).momentum(0.9).dampening(0.5), 1);
  expect_fused_like<Adam>(AdamOptions(0.1).weight_decay(0.1), 2);
  expect_fused_like<AdamW>(AdamWOptions(0.1).weight_decay(0.1).amsgrad(true), 3);
}

TEST(ListKernels, TakeNormsAndMultiplyInPlace) {
  const std::vector tensors{at::tensor({3.0F, -4.0F}), at::tensor({2.0F})};
  multiply_each(tensors, at::scalar_tensor(2));
  EXPECT_EQ(numbers_of(at::stack(norm_each(tensors, 2))), (Numbers{10, 4}));
  EXPECT_EQ(numbers_of(at::stack(norm_each(tensors, 1))), (Numbers{14, 4}));
}

TEST(ListKernels, UnscaleAndFindWhatIsNotFiniteInEachDtype) {
  for (const auto dtype : {at::kFloat, at::kDouble, at::kBFloat16}) {
    const std::vector tensors{at::full({2}, 8.0F), at::full({2}, 4, dtype)};
    EXPECT_EQ(scale_and_check(tensors, 0.5, at::kCPU).item<float>(), 0);
    EXPECT_EQ(numbers_of(at::cat(tensors)), (Numbers{4, 4, 2, 2}));
    tensors[1][1].fill_(std::numeric_limits<double>::infinity());
    EXPECT_EQ(scale_and_check(tensors, 0.5, at::kCPU).item<float>(), 1);
  }
}

}  // namespace
}  // namespace accel::tests
