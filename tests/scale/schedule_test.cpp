// Programs that repeat a path until the ranks expect it, and then leave it.
#include <random>

#include "support/training.hpp"

namespace accel::tests {
namespace {

using enum ShardingStrategy;

class KnownOrder : public RankTest {
 protected:
  void SetUp() override { ACCEL_REQUIRE_RANKS(2); }

  void use(ShardingStrategy strategy, bool overlap) {
    Options options = sharded(strategy, {.bucket_cap_mb = 1e-4, .overlap_communication = overlap});
    // Shared memory would gather without any order.
    if (is_mpi_available()) options.transport = Transport::Mpi;
    restart(options);
  }
};

constexpr int stack_depth = 5;

torch::nn::Sequential make_square_stack() {
  torch::manual_seed(0);
  torch::nn::Sequential net;
  for (int layer = 0; layer < stack_depth; ++layer) net->push_back(torch::nn::Linear(6, 6));
  net->to(device(), at::kDouble);
  return net;
}

// Every fifth step, all ranks or some skip, repeat or reorder layers.
Numbers path_of(uint32_t seed, int64_t step, int rank) {
  if (step % 5 != 4) return count_to(stack_depth - static_cast<int>((seed + (step / 10)) % 2));
  std::mt19937 random(static_cast<uint32_t>((seed * int64_t{1000}) + step));
  const auto kind = random() % 3;
  if (kind == 1 && rank > 0) return path_of(seed, step - 1, rank);
  if (kind == 2) random.discard(static_cast<uint64_t>(rank) * 16);
  Numbers path(1 + (random() % 7));
  for (int64_t& layer : path) layer = static_cast<int64_t>(random() % stack_depth);
  return path;
}

at::Tensor loss_along(torch::nn::Sequential& net, const Numbers& path, Place place) {
  at::Tensor x = batch_at(place).data;
  for (const int64_t layer : path) x = net->ptr(layer)->as<torch::nn::Linear>()->forward(x).tanh();
  return x.square().mean();
}

// AdamW decays a weight whose gradient is zeros, and skips one that has none.
TEST_F(KnownOrder, ChangesNoResultWhereRanksLeaveIt) {
  uint32_t seed = 0;
  for (const auto strategy : {FULL_SHARD, HYBRID_SHARD, SHARD_GRAD_OP, HYBRID_SHARD_ZERO2}) {
    for (const bool overlap : {false, true}) {
      SCOPED_TRACE(fmt::format("seed {}", ++seed));
      use(strategy, overlap);
      auto net = make_square_stack();
      auto oracle = make_square_stack();
      const auto plain = make_adamw(net->parameters());
      const auto alone = make_adamw(oracle->parameters());
      const auto [model, optimizer] = accelerator->prepare(net, *plain);
      for (int64_t step = 0; step < 25; ++step) {
        accelerator->backward(loss_along(net, path_of(seed, step, rank), {step, 0, rank}));
        optimizer.step();
        optimizer.zero_grad();
        for (int other = 0; other < ranks; ++other)
          (loss_along(oracle, path_of(seed, step, other), {step, 0, other}) / ranks).backward();
        alone->step();
        alone->zero_grad();
      }
      accelerator->summon_full_params(
          model, [&] { EXPECT_TRUE(match(net->parameters(), oracle->parameters(), 1e-11)); });
    }
  }
}

TEST_F(KnownOrder, SurvivesAFailedBackwardALoneEvaluationAndADroppedModel) {
  for (const auto strategy : {FULL_SHARD, HYBRID_SHARD}) {
    use(strategy, /*overlap=*/true);
    auto net = make_square_stack();
    auto oracle = make_square_stack();
    const auto plain = make_adamw(net->parameters());
    const auto alone = make_adamw(oracle->parameters());
    const auto [model, optimizer] = accelerator->prepare(net, *plain);
    std::optional teacher = accelerator->prepare(make_square_stack());
    const Numbers path = count_to(stack_depth);
    for (int64_t step = 0; step < 20; ++step) {
      if (step == 5) {
        const at::Tensor half = loss_along(net, {0, 1}, {step, 0, rank});
        half.register_hook([](const at::Tensor&) { throw std::runtime_error("planted"); });
        EXPECT_THROW(accelerator->backward(half * loss_along(net, path, {step, 0, rank})),
                     std::exception);
      }
      if (step == 10 && rank == 0) {
        const at::NoGradGuard no_gradients;
        EXPECT_TRUE(close(loss_along(net, path, {}), loss_along(oracle, path, {})));
      }
      if (step == 10) accelerator->wait_for_everyone();
      if (step == 15) teacher.reset();
      const at::Tensor loss = loss_along(net, path, {step, 0, rank});
      if (teacher) (*teacher)(batch_at({}).data);
      accelerator->backward(loss);
      optimizer.step();
      optimizer.zero_grad();
      for (int other = 0; other < ranks; ++other)
        (loss_along(oracle, path, {step, 0, other}) / ranks).backward();
      alone->step();
      alone->zero_grad();
    }
    accelerator->summon_full_params(
        model, [&] { EXPECT_TRUE(match(net->parameters(), oracle->parameters(), 1e-11)); });
  }
}

TEST_F(KnownOrder, SurvivesARankThatRunsOutOfMemoryInBackward) {
  use(FULL_SHARD, /*overlap=*/true);
  auto net = make_square_stack();
  auto oracle = make_square_stack();
  const auto model = accelerator->prepare(net);
  const Numbers path = count_to(stack_depth);
  const auto loss_of_rank = [&](torch::nn::Sequential& layers, int owner, bool is_greedy) {
    const at::Tensor early = loss_along(layers, {0, 1}, {.rank = owner});
    if (is_greedy)
      early.register_hook([](const at::Tensor& own) { own.new_empty(int64_t{1} << 46); });
    return early * loss_along(layers, path, {.rank = owner});
  };
  const auto train = [&](int64_t size) {
    for (int step = 0; step < 5; ++step) {
      net->zero_grad();
      accelerator->backward(loss_of_rank(net, rank, size == 2 && step == 4 && rank == 1));
    }
  };
  EXPECT_EQ(accelerator->find_executable_batch_size(train, 2), 1);
  for (int other = 0; other < ranks; ++other)
    (loss_of_rank(oracle, other, false) / ranks).backward();
  accelerator->summon_full_params(
      model,
      [&] {
        EXPECT_TRUE(match(gradients_of(net->parameters()), gradients_of(oracle->parameters())));
      },
      {.with_grads = true});
}

}  // namespace
}  // namespace accel::tests
