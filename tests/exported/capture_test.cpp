// `compile` on a GPU, against the same calls without it.
#include "exported/exports.hpp"
#include "support/trainer.hpp"
#include "torch_internals/autograd.hpp"

namespace accel::tests {
namespace {

class Capturing : public RankTest {
 protected:
  using Loss = std::function<at::Tensor(const PreparedModel<ExportedModel>&, const at::Tensor& x,
                                        int64_t step)>;

  void SetUp() override {
    if (device().is_cpu()) GTEST_SKIP() << "needs a GPU";
    if (!SmallExports::can_be_made()) GTEST_SKIP() << "needs Python's torch";
    static const auto exports = rank == 0 ? std::make_unique<SmallExports>(false) : nullptr;
    folder_ = accelerator->broadcast_object(exports ? exports->path("").string() : "");
  }

  static at::Tensor first_output(const PreparedModel<ExportedModel>& model, const at::Tensor& x,
                                 int64_t /*step*/) {
    return model(x).square().mean();
  }

  /// Returns an R for each of eight steps that has replayed a capture, and a dot for the others.
  std::string replays(const std::string& name, Options options, const Loss& loss = first_output) {
    options.sync_batch_norm = options.sync_batch_norm.value_or(false);
    std::string marks;
    const Named plain = train(name, options, loss, marks);
    options.compile = true;
    Named compiled;
    warnings = errors_of([&] { compiled = train(name, options, loss, marks); });
    for (const auto& [key, tensor] : plain)
      EXPECT_TRUE(close(compiled.at(key), tensor, 1e-5)) << key;
    return marks.substr(8);
  }

  std::string warnings;

 private:
  Named train(const std::string& name, const Options& options, const Loss& make_loss,
              std::string& marks) {
    restart(options);
    set_seed(0);
    const ExportedModel net(folder_ / (name + ".pt2"));
    torch::optim::SGD sgd(net->parameters(), torch::optim::SGDOptions(0.02).weight_decay(0.1));
    const auto [model, optimizer] = accelerator->prepare(net, sgd);
    at::Tensor loss;  // As in many loops, it outlives its step.
    for (int64_t step = 0; step < 8; ++step) {
      const auto scope = accelerator->accumulate();
      loss = make_loss(model, float_batch_at({step, 0, rank}, 6).data, step);
      marks += detail::has_node(loss, "Replayed") ? 'R' : '.';
      accelerator->backward(loss);
      optimizer.step();
      optimizer.zero_grad();
    }
    Named state;
    for (const auto& entry : accelerator->get_state_dict(model)) state[entry.key()] = *entry;
    return state;
  }

  std::filesystem::path folder_;
};

TEST_F(Capturing, ReplaysFromTheThirdCallWithNewDataWeightsAndRandomNumbers) {
  EXPECT_EQ(replays("dropping", {}), "..RRRRRR");
  EXPECT_EQ(replays("net", {.gradient_accumulation_steps = 2}), "..RRRRRR");
  EXPECT_EQ(replays("net", {.mixed_precision = PrecisionType::BF16}), "..RRRRRR");
  EXPECT_EQ(warnings.find("compile"), std::string::npos);
}

TEST_F(Capturing, FollowsShapesAndWeightsThatChange) {
  EXPECT_EQ(replays("net", {},
                    [](const auto& model, const at::Tensor& x, int64_t step) {
                      return first_output(model, x.slice(0, step == 3 || step > 4 ? 2 : 0), step);
                    }),
            "..R.R..R");
  EXPECT_EQ(replays("net", {},
                    [](const auto& model, const at::Tensor& x, int64_t step) {
                      if (step == 4) model->parameters()[0].set_requires_grad(false);
                      return first_output(model, x, step);
                    }),
            "..RR..RR");
}

TEST_F(Capturing, KeepsTheActivationsOfACallWhoseBackwardIsToCome) {
  EXPECT_EQ(replays("net", {},
                    [](const auto& model, const at::Tensor& x, int64_t /*step*/) {
                      const at::Tensor first = model(x);
                      return (first * model(x.cos())).mean();
                    }),
            ".RRRRRRR");
}

TEST_F(Capturing, GivesGradientsOnlyThroughTheOutputsThatAreUsed) {
  EXPECT_EQ(
      replays(
          "forked", {},
          [](const auto& model, const at::Tensor& x, int64_t step) {
            const auto outputs = model->forward_all(x);
            return (step % 3 == 2 ? outputs[0] + outputs[1] : outputs[step % 3]).square().mean();
          }),
      "..RRRRRR");
}

TEST_F(Capturing, SaysOnceWhyAModelRunsAsItIs) {
  const auto gives_up = [&](const std::string& name, const Options& options,
                            std::string_view reason) {
    EXPECT_EQ(replays(name, options), "........");
    EXPECT_EQ(warnings.find(reason) != std::string::npos, rank == 0) << warnings;
    EXPECT_EQ(warnings.find("no CUDA graph"), warnings.rfind("no CUDA graph"));
  };
  gives_up("choosing", {}, "higher_order::cond waits");
  gives_up("net", {.qat = {.enabled = true}}, "qat");
  gives_up("net", {.mixed_precision = PrecisionType::FP8}, "fp8");
  gives_up("net", {.mixed_precision = PrecisionType::BF16, .amp_black_weights = {{"head"}}},
           "amp_black_weights");
  if (ranks == 1) return;
  gives_up("net", {.sync_batch_norm = true}, "BatchNorm is synchronised");
  gives_up("net", {.sharding_strategy = ShardingStrategy::FULL_SHARD}, "sharded");
}

}  // namespace
}  // namespace accel::tests
