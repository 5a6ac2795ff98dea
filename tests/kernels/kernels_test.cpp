// Each operator that `compile` replaces, against LibTorch's in float64: results, and gradients of
// the first and second order.
#include <c10/util/ScopeExit.h>

#include <random>

#include "base/block_cache.hpp"
#include "kernels/batch_norm.hpp"
#include "kernels/kernel_rewrite.hpp"
#include "kernels/products.hpp"
#include "kernels/rowwise.hpp"
#include "support/checks.hpp"
#include "torch_internals/autograd.hpp"
#include "torch_internals/onednn.hpp"

namespace accel::tests {
namespace {

using detail::Tensors;

class Kernels : public ::testing::Test {
 protected:
  using Function = std::function<at::Tensor(const Tensors&)>;

  Kernels() { torch::manual_seed(0); }

  int64_t draw(int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(random_);
  }

  static Tensors derivatives(const at::Tensor& result, const Tensors& inputs) {
    const at::Tensor loss =
        (result * at::arange(result.numel()).cos().view(result.sizes())).sin().sum();
    Tensors found = torch::autograd::grad({loss}, inputs, {}, /*retain_graph=*/true);
    at::Tensor penalty = at::zeros({});
    for (const at::Tensor& first :
         torch::autograd::grad({loss}, inputs, {}, true, /*create_graph=*/true))
      penalty = penalty + first.square().sum();
    for (const at::Tensor& second : torch::autograd::grad({penalty}, inputs))
      found.push_back(second);
    found.push_back(result);
    return found;
  }

  [[nodiscard]] at::Tensor compiled(const Function& function, const Tensors& inputs) const {
    const detail::RewriteScope scope(rewrites_);
    return function(inputs);
  }

  void expect_kernel(const Function& function, const Tensors& values,
                     const Function& plain = nullptr) const {
    Tensors narrow;
    Tensors wide;
    for (const at::Tensor& value : values) {
      narrow.push_back(value.detach().requires_grad_());
      wide.push_back(value.detach().to(at::kDouble).requires_grad_());
    }
    const at::Tensor result = compiled(function, narrow);
    EXPECT_TRUE(detail::has_node(result, "KernelNode"));
    const Tensors actual = derivatives(result, narrow);
    const Tensors expected = derivatives((plain ? plain : function)(wide), wide);
    for (size_t index = 0; index < actual.size(); ++index) {
      const double scale = std::max(1.0, expected[index].abs().max().item<double>());
      EXPECT_TRUE(close(actual[index], expected[index], 1e-4 * scale))
          << index << " of " << values[0].sizes();
    }
    const at::NoGradGuard no_gradients;
    EXPECT_TRUE(close(compiled(function, narrow), result, 0));
  }

 private:
  std::mt19937 random_{0};  // NOLINT(*-random-generator-seed, cert-msc*)
  std::shared_ptr<const detail::Rewrites> rewrites_ = std::make_shared<detail::Rewrites>(
      std::vector{detail::make_kernel_rewrite(detail::KernelUse::Float32)});
};

TEST_F(Kernels, MultiplyMatricesOfAnyLayout) {
  for (int round = 0; round < 5; ++round) {
    const int64_t rows = draw(1, 9);
    const int64_t inner = draw(1, 40);
    const int64_t columns = draw(1, 40);
    const at::Tensor weight = at::randn({columns, inner}) / 4;
    expect_kernel([](const Tensors& x) { return at::linear(x[0], x[1], x[2]); },
                  {at::randn({rows, 2, inner}).transpose(0, 1), weight, at::randn({columns})});
    expect_kernel([](const Tensors& x) { return at::addmm(x[2], x[0], x[1].t()).relu_(); },
                  {at::randn({rows, inner}), weight, at::randn({columns})});
    expect_kernel([](const Tensors& x) { return x[0].mm(x[0].t()).mm(x[0]); }, {weight});
  }
}

TEST_F(Kernels, MultiplyByEachLibraryOnAnyNumberOfThreads) {
  using enum detail::ProductLibrary;
  const auto matrix = [&](int64_t rows, int64_t columns) {
    const std::array layouts{
        at::randn({rows, columns + 3}).narrow(1, 1, columns), at::randn({columns, rows}).t(),
        at::randn({rows, columns, 2}).select(2, 1), at::randn({columns}).expand({rows, columns})};
    return layouts.at(draw(0, 3));
  };
  const auto restore =
      c10::make_scope_exit([earlier = at::get_num_threads()] { at::set_num_threads(earlier); });
  for (int round = 0; round < 60; ++round) {
    const auto size = [&] { return draw(1, draw(0, 1) == 0 ? 20 : 600); };
    const at::Tensor left = matrix(size(), size());
    const at::Tensor right = matrix(left.size(1), size());
    const at::Tensor bias = round % 2 == 0 ? matrix(1, right.size(1))[0] : at::Tensor();
    const auto product = [&](detail::ProductLibrary library, int threads) {
      at::set_num_threads(threads);
      at::Tensor result = at::full({left.size(0), right.size(1)}, NAN);
      detail::multiply(library, result, left, right, bias);
      return result;
    };
    at::Tensor expected = left.to(at::kDouble).mm(right.to(at::kDouble));
    if (bias.defined()) expected += bias;
    for (const auto library : {Blas, detail::can_use_onednn() ? OneDnn : Blas, Own})
      EXPECT_TRUE(close(product(library, 1), expected, 5e-4)) << left.sizes() << right.sizes();
    EXPECT_TRUE(close(product(Own, 3), product(Own, 1), 0));
  }
}

TEST_F(Kernels, LetTheInputOfAFrozenLayerChange) {
  const at::Tensor source = at::randn({3, 4}).requires_grad_();
  const at::Tensor x = source * 2;
  const at::Tensor result = compiled(
      [](const Tensors& given) { return at::linear(given[0], given[1]); }, {x, at::ones({5, 4})});
  x.zero_();
  result.sum().backward();
  EXPECT_TRUE(close(source.grad(), at::full({3, 4}, 10.0)));
}

TEST_F(Kernels, LookUpEmbeddings) {
  const at::Tensor indices = at::randint(5, {3, 7}, at::kInt);
  for (const int64_t padding : {-1, 2})
    expect_kernel([&](const Tensors& x) { return at::embedding(x[0], indices, padding); },
                  {at::randn({6, 4})});
}

TEST_F(Kernels, ComputeCrossEntropy) {
  for (const int64_t reduction : {at::Reduction::None, at::Reduction::Mean, at::Reduction::Sum}) {
    const int64_t classes = draw(3, 2500);
    const at::Tensor targets = at::tensor({0L, 2L, -100L, classes - 1});
    const at::Tensor logits = (at::randn({classes, 4}) * 9).t() - 50;
    expect_kernel(
        [&](const Tensors& x) { return at::cross_entropy_loss(x[0], targets, {}, reduction); },
        {logits});
  }
}

TEST_F(Kernels, TreatOddLogitsAndTargetsAsLibTorchDoes) {
  const auto loss = [](const Tensors& x) {
    return at::cross_entropy_loss(x[0], x[1], {}, at::Reduction::None);
  };
  const float huge = INFINITY;
  const at::Tensor logits = at::tensor({1.F, -huge, 2.F, 1.F, huge, 2.F, 1.F, NAN, 2.F, 1.F, -NAN,
                                        2.F, -huge, 0.F, 0.F, 3e38F, 0.F, -3e38F})
                                .view({-1, 3});
  const Tensors given{logits, at::zeros({6}, at::kLong)};
  EXPECT_TRUE(at::allclose(compiled(loss, given), loss(given), 1e-6, 0, /*equal_nan=*/true));
  EXPECT_THROW(static_cast<void>(compiled(loss, {logits, given[1] + 3})), c10::IndexError);
}

TEST_F(Kernels, NormaliseRows) {
  for (const int64_t rows : {1, 70}) {
    const int64_t width = draw(5, 1100);
    const Tensors given{at::randn({2, rows, width}) + 3, at::randn({width}), at::randn({width})};
    expect_kernel([&](const Tensors& x) { return at::layer_norm(x[0], {width}, x[1], x[2]); },
                  given);
    expect_kernel([&](const Tensors& x) { return at::layer_norm(x[0], {width}, x[1]); },
                  {given[0].transpose(0, 1), given[1]});
    expect_kernel([&](const Tensors& x) { return at::rms_norm(x[0], {width}, x[1], 0.5); },
                  {given[0], given[1]});
  }
}

TEST_F(Kernels, NormaliseBatchesWithTheirResidualsAndStatistics) {
  const auto norm = [](const Tensors& x) {
    return at::batch_norm(x[0], x[1], x[2], x.size() > 4 ? x[3] : at::Tensor(),
                          x.size() > 4 ? x[4] : at::Tensor(), /*training=*/true, 0.3, 0.01,
                          /*cudnn_enabled=*/false);
  };
  const auto fused = [](const Tensors& x) {
    return detail::fast_batch_norm({.x = x[0],
                                    .weight = x[1],
                                    .bias = x[2],
                                    .running_mean = {},
                                    .running_var = {},
                                    .eps = 0.01,
                                    .residual = x.size() > 3 ? x[3] : at::Tensor(),
                                    .rectifies = true})
        .value_or(at::Tensor());
  };
  for (const at::Tensor& x : {at::randn({5, 3}), at::randn({3, 9, 11, 19}).movedim(-1, 1) + 5}) {
    const at::Tensor weight = at::randn({x.size(1)});
    const at::Tensor bias = at::randn({x.size(1)});
    expect_kernel(norm, {x, weight, bias});
    expect_kernel(fused, {x, weight, bias},
                  [&](const Tensors& given) { return norm(given).relu(); });
    expect_kernel(fused, {x, weight, bias, at::randn_like(x)},
                  [&](const Tensors& given) { return (norm(given) + given[3]).relu(); });
    const Tensors actual{x + 1000, weight, bias, bias.clone(), weight.abs()};
    const Tensors expected{actual[0].to(at::kDouble), weight.to(at::kDouble), bias.to(at::kDouble),
                           bias.to(at::kDouble), weight.abs().to(at::kDouble)};
    EXPECT_TRUE(close(compiled(norm, actual), norm(expected), 1e-3));
    EXPECT_TRUE(close(actual[3], expected[3], 1e-4));
    EXPECT_TRUE(close(actual[4], expected[4], 1e-4));
  }
}

TEST_F(Kernels, ComputeBothFormsOfGelu) {
  for (const char* form : {"none", "tanh"}) {
    const auto gelu = [&](const Tensors& x) { return at::gelu(x[0], form); };
    const at::Tensor x = at::linspace(-20, 9, 1001);
    expect_kernel(gelu, {x});
    EXPECT_TRUE(close(compiled(gelu, {x}), gelu({x.to(at::kDouble)}), 1e-6));
  }
}

TEST_F(Kernels, GateAndRotate) {
  expect_kernel(
      [](const Tensors& x) { return detail::fast_gate(x[0], x[1]).value_or(at::Tensor()); },
      {at::linspace(-100, 9, 303), at::randn({303})},
      [](const Tensors& x) { return at::silu(x[0]) * x[1]; });
  const at::Tensor cos = at::randn({1, 1, 5, 22});
  const at::Tensor sin = at::randn({5, 22});
  for (const at::Tensor& heads :
       {at::randn({2, 5, 3, 22}).transpose(1, 2), at::randn({2, 3, 22, 5}).mT()}) {
    expect_kernel(
        [&](const Tensors& x) {
          return detail::fast_rotary(x[0], cos, sin).value_or(at::Tensor());
        },
        {heads},
        [&](const Tensors& x) {
          return (x[0] * cos) + (at::cat({-x[0].slice(3, 11), x[0].slice(3, 0, 11)}, 3) * sin);
        });
  }
}

TEST_F(Kernels, Convolve) {
  const auto images = [](at::IntArrayRef sizes) {
    return at::randn(sizes).contiguous(at::MemoryFormat::ChannelsLast);
  };
  for (int round = 0; round < 3; ++round) {
    expect_kernel([](const Tensors& x) { return at::conv2d(x[0], x[1], x[2], 1, 1); },
                  {images({4, 32, draw(9, 13), draw(9, 13)}), at::randn({48, 32, 3, 3}) / 30,
                   at::randn({48})});
    const std::array stride{draw(1, 3), draw(1, 3)};
    const std::array padding{draw(0, 2), draw(0, 2)};
    expect_kernel(
        [&](const Tensors& x) { return at::conv2d(x[0], x[1], {}, stride, padding); },
        {images({2, 3, draw(4, 9), draw(4, 9)}), images({64, 3, draw(1, 4), draw(1, 4)}) / 9});
  }
}

TEST_F(Kernels, DropOnlyAttentionMasksThatChangeNothing) {
  const auto attend = [](const Tensors& x) {
    return at::scaled_dot_product_attention(x[0], x[1], x[1], x[2]);
  };
  const at::Tensor all = at::ones({2, 1, 3, 5}, at::kBool);
  const at::Tensor padded = all.tril();
  padded[1][0][2][1] = false;
  for (const at::Tensor& mask : {all, all.tril(), all.tril(2), padded, all[0][0][0].expand({3, 5}),
                                 all.tril()[0][0][0].expand({3, 5})}) {
    const Tensors given{at::randn({2, 2, 3, 4}), at::randn({2, 2, 5, 4}), mask};
    EXPECT_TRUE(close(compiled(attend, given), attend(given), 1e-6));
  }
}

TEST(BlockCache, ReusesBlocksAndKeepsNoMoreThanItsLimit) {
  constexpr size_t mebibyte = 1 << 20;
  detail::BlockCache cache;
  void* first = cache.take(mebibyte + 1);
  EXPECT_TRUE(cache.give_back(first));
  EXPECT_FALSE(cache.give_back(first));
  EXPECT_EQ(cache.take(mebibyte + 999), first);
  cache.give_back(first);
  for (size_t size = 1; size <= 16; ++size) cache.give_back(cache.take(size * mebibyte));
  EXPECT_GE(cache.kept_bytes(), 16 * mebibyte);
  EXPECT_LE(cache.kept_bytes(), 24 * mebibyte);
  EXPECT_EQ(cache.take(SIZE_MAX), nullptr);
  EXPECT_EQ(cache.take(size_t{1} << 60), nullptr);
}

}  // namespace
}  // namespace accel::tests
