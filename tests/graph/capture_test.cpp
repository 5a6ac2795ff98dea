// `compile` for C++ models on a GPU. exported/capture_test.cpp has what both kinds of model share.
#include "support/untouched.hpp"
#include "torch_internals/autograd.hpp"

namespace accel::tests {
namespace {

class CapturedModules : public UntouchedTest {
 protected:
  void SetUp() override {
    if (device().is_cpu()) GTEST_SKIP() << "needs a GPU";
  }

  /// Compares eight steps with the same steps without `compile`. Returns an R for each step that
  /// has replayed a capture, and a dot for the others.
  std::string replays(const Decoder::Between& between, Options options = {}) {
    std::string marks;
    const Weights plain = train(between, options, marks);
    options.compile = true;
    Weights compiled;
    warnings = errors_of([&] { compiled = train(between, options, marks); });
    EXPECT_TRUE(match(compiled, plain, 1e-10));
    return marks.substr(8);
  }

  void expect_no_capture(const Decoder::Between& between, std::string_view reason,
                         const Options& options = {}) {
    EXPECT_EQ(replays(between, options), "........");
    EXPECT_EQ(warnings.find(reason) != std::string::npos, rank == 0) << warnings;
    EXPECT_EQ(warnings.find("compile"), warnings.rfind("compile")) << warnings;
  }

  std::string warnings;

 private:
  Weights train(const Decoder::Between& between, const Options& options, std::string& marks) {
    restart(options);
    set_seed(0);
    net = decoder({}, between)();
    net->to(at::kDouble);
    const auto sgd = make_sgd(net->parameters());
    const auto [model, optimizer] = accelerator->prepare(net, *sgd);
    for (int64_t step = 0; step < 8; ++step) {
      const Batch rows = own_rows(sequences_at(step, 8));
      const at::Tensor loss = sequence_loss(model(rows.data), rows.target);
      marks += detail::has_node(loss, "Replayed") ? 'R' : '.';
      accelerator->backward(loss);
      optimizer.step();
      optimizer.zero_grad();
    }
    return accelerator->get_state_dict(model).values();
  }
};

TEST_F(CapturedModules, TrainLikeOneProcess) {
  EXPECT_TRUE(trains_like_one_process({.compile = true}, decoder(), {8, 8, 8, 8, 11, 8}));
  EXPECT_TRUE(trains_like_one_process({.mixed_precision = PrecisionType::BF16, .compile = true},
                                      decoder(), {8, 8, 8, 8}, 0.08));
}

TEST_F(CapturedModules, ReplayFromTheThirdCallWithNewRandomNumbers) {
  EXPECT_EQ(replays([](Decoder&, const at::Tensor& x) { return at::dropout(x, 0.3, true); }),
            "..RRRRRR");
  EXPECT_EQ(warnings.find("compile"), std::string::npos) << warnings;
}

TEST_F(CapturedModules, FollowBranchesNumbersAndTensorsThatChange) {
  const auto counting = [](const auto& use) {
    return [use, calls = std::make_shared<int>()](Decoder&, const at::Tensor& x) {
      return use(x, (*calls)++ % 8);
    };
  };
  EXPECT_EQ(replays(counting([](const at::Tensor& x, int step) { return step < 4 ? x : x.cos(); })),
            "..RR..RR");
  EXPECT_EQ(replays(counting([](const at::Tensor& x, int step) { return x / (1 + step); })),
            "........");
  EXPECT_EQ(replays(counting([](const at::Tensor& x, int step) {
              return x / at::full({1}, 1 + step, at::device(device()));
            })),
            "..RRRRRR");
}

TEST_F(CapturedModules, SayOnceWhyTheyRunAsTheyAre) {
  expect_no_capture([](Decoder&, const at::Tensor& x) { return x * at::rand({}); },
                    "not on the GPU");
  expect_no_capture([](Decoder&, const at::Tensor& x) { return x / x.max().item<double>(); },
                    "calls aten::item");
  expect_no_capture(
      [](Decoder&, const at::Tensor& x) {
        return checkpoint([](const at::Tensor& y) { return y.sin(); }, x);
      },
      "recomputed");
  at::Tensor kept;
  at::Tensor its_view;
  expect_no_capture(
      [&](Decoder&, const at::Tensor& x) {
        kept = x.sin();
        its_view = kept.flatten();
        return x;
      },
      "shares its memory");
  if (ranks == 1) return;
  expect_no_capture(nullptr, "sharded", {.sharding_strategy = ShardingStrategy::FULL_SHARD});
  expect_no_capture(nullptr, "split", {.tp_size = 2});
}

TEST_F(CapturedModules, AreNotCapturedIfTheirKernelsAreLarge) {
  restart({.compile = true});
  const auto model = accelerator->prepare(torch::nn::Linear(2, 2048));
  const at::Tensor rows = on_device(at::ones({2048, 2}));
  warnings = errors_of([&] {
    for (int call = 0; call < 3; ++call) EXPECT_FALSE(detail::has_node(model(rows), "Replayed"));
  });
  EXPECT_EQ(contains(warnings, {"would gain nothing"}), rank == 0);
}

}  // namespace
}  // namespace accel::tests
