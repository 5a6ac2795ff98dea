// Errors that all ranks throw together, and the request to stop. Failures that end a job are in
// failures/.
#include <unistd.h>

#include <csignal>

#include "support/training.hpp"

namespace accel::tests {
namespace {

class Checks : public RankTest, public ::testing::WithParamInterface<ShardingStrategy> {
 protected:
  Checks() { use({}); }
  void use(Options options) { restart(sharded(GetParam(), std::move(options))); }

  torch::nn::Sequential net = make_mlp();
  std::unique_ptr<torch::optim::Optimizer> sgd = make_sgd(net->parameters());
};

std::string at_line(int line) { return fmt::format(" at {}:{}\n", __FILE__, line); }

TEST_P(Checks, NameEachRanksCallAndLine) {
  ACCEL_REQUIRE_RANKS(2);
  const auto model = accelerator->prepare(net);
  const auto loss = loss_of(net, batch_at({}));
  constexpr int line = __LINE__;
  const auto train = [&] { accelerator->backward(loss); };
  const auto gather = [&] { static_cast<void>(accelerator->gather(at::ones({2, 3}))); };
  const auto prepare = [&] { static_cast<void>(accelerator->prepare(make_mlp(), *sgd)); };
  EXPECT_TRUE(refuses([&] { rank == 0 ? gather() : prepare(); },
                      {"rank 0: gather(), float32[2, 3]" + at_line(line + 2), at_line(line + 3)}));
  EXPECT_TRUE(
      refuses([&] { rank == 0 ? train() : gather(); }, {"rank 0: backward()", at_line(line + 1)}));
}

TEST_P(Checks, CompareOptimizersWhenTheyArePrepared) {
  ACCEL_REQUIRE_RANKS(2);
  torch::optim::AdamW adamw(net->parameters(),
                            torch::optim::AdamWOptions().weight_decay(rank == 1 ? 0.5 : 0));
  EXPECT_TRUE(refuses([&] { return accelerator->prepare(net, adamw); },
                      {"prepare(optimizer)", "weight_decay=0.5"}));
}

TEST_P(Checks, UnderDebugPassASoundRun) {
  use({.gradient_accumulation_steps = 2, .debug = true});
  EXPECT_TRUE(trains_like_one_process({}));
}

TEST_P(Checks, UnderDebugNameTheFirstGradientThatIsNotFinite) {
  use({.gradient_accumulation_steps = 2, .bucket_cap_mb = 1e-4, .debug = true});
  const auto model = accelerator->prepare(net);
  const auto micro_batch = [&](bool spoils) {
    const auto scope = accelerator->accumulate();
    auto hidden = net[1]->as<torch::nn::Tanh>()->forward(
        net[0]->as<torch::nn::Linear>()->forward(batch_at({}).data));
    hidden = net[2]->as<torch::nn::Linear>()->forward(hidden);
    if (spoils) hidden.register_hook([](const at::Tensor& gradient) { return gradient / 0; });
    accelerator->backward(net[4]->as<torch::nn::Linear>()->forward(hidden).sum());
  };
  micro_batch(rank == ranks - 1);
  const std::string where = ranks > 1 ? fmt::format("on rank {}", ranks - 1) : "on this rank";
  EXPECT_TRUE(refuses([&] { micro_batch(false); }, {"backward gave 2.", where}));
}

TEST_P(Checks, UnderDebugNameAReplicaThatDrifts) {
  ACCEL_REQUIRE_RANKS(2);
  use({.ignored_modules = "2", .debug = true});
  const auto model = accelerator->prepare(net);
  const auto optimizer = accelerator->prepare(*sgd);
  accelerator->backward(loss_of(net, batch_at({})));
  if (rank == 1) net->parameters()[3].data()[0] += 1e-9;
  EXPECT_TRUE(refuses([&] { optimizer.step(); }, {"2.bias differs between rank 0 and rank 1"}));
}

TEST_P(Checks, ASignalStopsAJobThatHasGivenUpItsGradients) {
  std::signal(SIGUSR1, SIG_IGN);
  const auto [model, optimizer] = accelerator->prepare(net, *sgd);
  const auto folder = accelerator->broadcast_object(
      (std::filesystem::temp_directory_path() / fmt::format("accel-checks-{}", getpid())).string());
  accelerator->save_state(folder);
  EXPECT_FALSE(accelerator->should_stop());
  std::raise(SIGUSR1);
  const std::vector<std::function<void()>> ways{
      [&] { accelerator->load_state(folder); }, [&] { net.ptr()->zero_grad(); },
      [&] { net.ptr()->zero_grad(false); }, [&, own = optimizer] { own.zero_grad(false); }};
  for (const auto& give_up : ways) {
    accelerator->backward(loss_of(net, batch_at({})));
    EXPECT_FALSE(accelerator->should_stop());
    give_up();
    EXPECT_TRUE(accelerator->should_stop());
  }
  if (rank == 0) std::filesystem::remove_all(folder);
}

auto* handler_of(int signal) {
  struct sigaction action{};
  sigaction(signal, nullptr, &action);
  return action.sa_handler;
}

TEST_P(Checks, ASignalToOneRankStopsAllAtTheEndOfTheWindow) {
  static volatile std::sig_atomic_t own_handler_ran = 0;
  own_handler_ran = 0;
  std::signal(SIGTERM, SIG_DFL);
  std::signal(SIGUSR1, [](int /*signal*/) { own_handler_ran = 1; });
  use({.gradient_accumulation_steps = 3});
  const auto model = accelerator->prepare(net);
  const auto optimizer = accelerator->prepare(*sgd);
  EXPECT_EQ(handler_of(SIGTERM), SIG_DFL);
  int micro_batches = 0;
  for (; !accelerator->should_stop() && micro_batches < 20; ++micro_batches) {
    const auto scope = accelerator->accumulate();
    if (micro_batches == 3 && rank == ranks - 1) std::raise(SIGUSR1);
    accelerator->backward(loss_of(net, batch_at({})));
    EXPECT_FALSE(accelerator->should_stop()) << "before the step";
    optimizer.step();
  }
  EXPECT_EQ(micro_batches, 6);
  EXPECT_EQ(own_handler_ran == 1, rank == ranks - 1);
  accelerator.reset();
  EXPECT_EQ(handler_of(SIGTERM) == SIG_DFL, rank != ranks - 1);
}

INSTANTIATE_TEST_SUITE_P(, Checks,
                         ::testing::Values(ShardingStrategy::NO_SHARD,
                                           ShardingStrategy::FULL_SHARD));

}  // namespace
}  // namespace accel::tests
