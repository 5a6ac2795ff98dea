#include "support/training.hpp"

namespace accel::tests {
namespace {

using namespace torch::nn;

class Recomputation : public RankTest {
 protected:
  /// A function that counts its calls.
  auto counted(int& calls) {
    return [&calls, held = weight](const at::Tensor& x) {
      ++calls;
      return (x * held).sin();
    };
  }

  at::Tensor weight = on_device(torch::ones({3})).requires_grad_();
  at::Tensor input = on_device(torch::ones({3}));
};

// All that a region must replay: dropout, its own generator, statistics, a buffer that feeds back
// into the result, a write to its input, a nested region, and one block twice.
struct AwkwardImpl : Module {
  at::Tensor block(at::Tensor x) {
    x = inner->forward(x.relu_());
    drift.add_(x.detach().mean());
    x = checkpoint([this](const at::Tensor& y) { return inner->forward(y); }, x * drift.clone());
    return x * at::rand(x.sizes(), generator).to(x.options());
  }

  at::Tensor forward(const at::Tensor& inputs) {
    auto x = checkpoint(first, inputs) * 1;  // Its input needs no gradient.
    for (int pass = 0; pass < 2; ++pass)
      x = checkpoint([this](const auto& y) { return block(y); }, x);
    return x;
  }

  Linear first = register_module("first", Linear(6, 8));
  Linear unused = register_module("unused", Linear(2, 2));
  Sequential inner = register_module(
      "inner", Sequential(Linear(8, 8), BatchNorm1d(BatchNormOptions(8).momentum(std::nullopt)),
                          Dropout(0.3), GELU()));
  at::Tensor drift = register_buffer("drift", torch::ones({}));
  at::Generator generator = at::detail::createCPUGenerator(5);
};
TORCH_MODULE(Awkward);

TEST_F(Recomputation, ChangesNoBitOfGradientsBuffersOrLaterDraws) {
  for (const auto precision : {PrecisionType::NO, PrecisionType::BF16}) {
    const auto train = [&](bool recomputes) {
      errors_of([&] {
        restart({.mixed_precision = precision,
                 .activation_checkpointing = recomputes,
                 .sync_batch_norm = precision == PrecisionType::NO});
      });
      Awkward net;
      torch::optim::SGD sgd(net->parameters(), 0.1);
      const auto [model, optimizer] = accelerator->prepare(net, sgd);
      for (int64_t update = 0; update < 3; ++update) {
        optimizer.zero_grad();
        accelerator->backward(model(float_batch_at({update, 0, rank}).data).square().mean());
        optimizer.step();
      }
      Weights results = gradients_of(net->parameters());
      for (const auto& buffer : net->buffers()) results.push_back(buffer);
      results.push_back(at::rand({3}, at::device(device())));
      return results;
    };
    const Weights plain = train(false);
    EXPECT_TRUE(match(train(true), plain, 0));
  }
}

TEST_F(Recomputation, HoldsOnlyTheOutermostInputAfterForward) {
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> made;
  const auto layer = [&](const at::Tensor& x) {
    const auto y = (x * weight).exp();
    made.push_back(y.storage().getWeakStorageImpl());
    return y.log();
  };
  const auto alive = [&] {
    return std::ranges::count(made, false, [](auto& m) { return m.expired(); });
  };
  const auto loss = checkpoint(
      [&](const at::Tensor& x) {
        const auto between = layer(x);
        made.push_back(between.storage().getWeakStorageImpl());
        return checkpoint(layer, between).sum();
      },
      input);
  EXPECT_EQ(made.size(), 3);
  EXPECT_EQ(alive(), 0);
  loss.backward();
  EXPECT_EQ(alive(), 0);
  EXPECT_TRUE(close(weight.grad(), at::full({3}, 2), 1e-6));
}

TEST_F(Recomputation, TakesAndReturnsContainersWithoutAnAccelerator) {
  accelerator.reset();
  int calls = 0;
  const auto [product, count] = checkpoint(
      [&](const std::vector<at::Tensor>& pair, const std::optional<at::Tensor>& mask, double by) {
        EXPECT_TRUE(pair[0].is_same(pair[1]));
        EXPECT_FALSE(mask.has_value());
        return std::pair(pair[0] * pair[1] * by, ++calls);
      },
      std::vector{weight, weight}, std::optional<at::Tensor>(), 4.0);
  product.sum().backward({}, /*retain_graph=*/true);
  product.sum().backward();
  EXPECT_EQ(calls, 2);
  EXPECT_TRUE(close(weight.grad(), at::full({3}, 16)));
}

TEST_F(Recomputation, AllowsGradientsInsideARegionAndOfGradients) {
  const auto force = [&](const at::Tensor& x) {
    return torch::autograd::grad({(x * weight).sin().sum()}, {x}, {}, true, true)[0];
  };
  const auto position = on_device(torch::rand({3})).requires_grad_();
  const auto second_derivative = [&](const at::Tensor& result) {
    const auto first = torch::autograd::grad({result.square().sum()}, {weight}, {}, true, true)[0];
    return torch::autograd::grad({first.sum()}, {weight})[0];
  };
  EXPECT_TRUE(
      close(second_derivative(checkpoint(force, position)), second_derivative(force(position)), 0));
}

TEST_F(Recomputation, IsSwitchedByOptionsSegmentBySegment) {
  const auto calls_under = [&](Options options) {
    restart(std::move(options));
    std::array<int, 3> calls{};
    for (int step = 0; step < 2; ++step) {
      at::Tensor x = input;
      for (int& count : calls) x = checkpoint(counted(count), x);
      accelerator->backward(x.sum());
    }
    return calls;
  };
  EXPECT_EQ(calls_under({}), (std::array{4, 4, 4}));
  EXPECT_EQ(calls_under({.activation_checkpointing = false}), (std::array{2, 2, 2}));
  EXPECT_EQ(calls_under({.no_recompute_segments = Numbers{0, 2}}), (std::array{2, 4, 2}));
}

TEST_F(Recomputation, SaysHowToMarkARegionIfThereIsNone) {
  for (const bool marks : {false, true}) {
    restart({.activation_checkpointing = true});
    int calls = 0;
    const auto loss = marks ? checkpoint(counted(calls), input).sum() : weight.sum();
    const auto notice = errors_of([&] { accelerator->backward(loss); });
    EXPECT_EQ(contains(notice, {"accel::checkpoint(block, x)"}), !marks && rank == 0);
  }
}

TEST_F(Recomputation, RefusesToReplayWhatHasChanged) {
  int calls = 0;
  for (const at::Tensor& changed : {weight, input}) {
    const auto loss = checkpoint(counted(calls), input).sum();
    changed.detach().add_(1);
    EXPECT_TRUE(refuses([&] { loss.backward(); }, {"changed in place"}));
  }
  const auto overwrites = [&](const at::Tensor& x) { return (x * weight).exp().add_(1); };
  EXPECT_TRUE(refuses([&] { checkpoint(overwrites, input).sum().backward(); }, {"in place"}));

  Dropout dropout;
  const auto loss = checkpoint([&](const auto& x) { return dropout(x).sin(); }, weight).sum();
  dropout->eval();
  EXPECT_TRUE(refuses([&] { loss.backward(); }, {"when it was recomputed", "training mode"}));
}

TEST_F(Recomputation, LeavesNothingSwitchedOnAfterAnException) {
  const auto throws = [](const at::Tensor& x) { return x.view({2}); };
  EXPECT_THROW(checkpoint(throws, weight), c10::Error);
  int calls = 0;
  counted(calls)(input).sum().backward();
  EXPECT_EQ(calls, 1);
  EXPECT_TRUE(close(weight.grad(), input.cos()));
}

}  // namespace
}  // namespace accel::tests
