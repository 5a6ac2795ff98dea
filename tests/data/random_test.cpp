// Which ranks draw the same random numbers.
#include <set>

#include "support/loading.hpp"

namespace accel::tests {
namespace {

class RandomNumbers : public LoaderTest {
 protected:
  RandomNumbers() { set_seed(5); }

  /// How many different values the ranks have.
  int kinds_of(const at::Tensor& values) {
    const auto all = accelerator->gather_object(detail::encode(values));
    return static_cast<int>(std::set(all.begin(), all.end()).size());
  }

  static torch::nn::Sequential make_dropout() {
    return torch::nn::Sequential{torch::nn::Linear(2, 64), torch::nn::Dropout(0.5)};
  }
};

TEST_F(RandomNumbers, DifferInALoopAndAModelsCallAndLeaveTheSharedOnesAlone) {
  const auto model = accelerator->prepare(make_dropout());
  const auto before = at::detail::getDefaultCPUGenerator().clone();
  const auto input = at::ones({1, 2});
  const auto first = model(input);
  EXPECT_EQ(kinds_of(first), ranks);
  EXPECT_EQ(kinds_of(model->forward(input)), ranks);
  EXPECT_FALSE(model(input).equal(first));
  if (rank == 0) (void)model(input);
  std::set<double> seen;
  for ([[maybe_unused]] const auto& batch : prepare(at::arange(3 * ranks), {})) {
    const auto noise = at::randn({3 + rank}, at::kDouble)[0];
    EXPECT_EQ(kinds_of(noise), ranks);
    EXPECT_TRUE(seen.insert(noise.item<double>()).second);
  }
  EXPECT_TRUE(close(at::randn({5}), at::randn({5}, before), 0));
}

TEST_F(RandomNumbers, RepeatAfterTheSameSeedOrARestoredGenerator) {
  const auto model = accelerator->prepare(make_dropout());
  const auto input = at::ones({1, 2});
  torch::manual_seed(1);
  const auto first = model(input);
  auto generator = at::detail::getDefaultCPUGenerator();
  const auto state = generator.get_state();
  const auto second = model(input);
  generator.set_state(state);
  EXPECT_TRUE(model(input).equal(second));
  torch::manual_seed(1);
  EXPECT_TRUE(model(input).equal(first));
}

TEST_F(RandomNumbers, DoNotRepeatWhenAnInnerLoopRunsUnderAFixedSeed) {
  const auto inner = prepare(at::arange(ranks), {});
  auto generator = at::detail::getDefaultCPUGenerator();
  std::set<double> outer_noise;
  std::set<double> inner_noise;
  for ([[maybe_unused]] const auto& batch : prepare(at::arange(4 * ranks), {})) {
    outer_noise.insert(at::rand({}).item<double>());
    const auto state = generator.get_state();
    torch::manual_seed(9);
    for ([[maybe_unused]] const auto& row : inner) inner_noise.insert(at::rand({}).item<double>());
    generator.set_state(state);
  }
  EXPECT_EQ(outer_noise.size(), 4U);
  EXPECT_EQ(inner_noise.size(), 1U);
}

TEST_F(RandomNumbers, AreAlikeInsideSharedRandomWhateverTheSeeds) {
  for (const bool device_specific : {false, true}) {
    set_seed(5, {.device_specific = device_specific});
    std::set<double> seen;
    for ([[maybe_unused]] const auto& batch : prepare(at::arange(3 * ranks), {})) {
      {
        const auto alike = accelerator->shared_random();
        const auto choice = at::rand({});
        EXPECT_EQ(kinds_of(choice), 1);
        EXPECT_TRUE(seen.insert(choice.item<double>()).second);
      }
      EXPECT_EQ(kinds_of(at::rand({})), ranks);
    }
    EXPECT_EQ(kinds_of(at::rand({})), device_specific ? ranks : 1);
  }
}

struct Langevin : torch::optim::SGD {
  using SGD::SGD;
  at::Tensor step(LossClosure closure) override {
    for (const at::Tensor& weight : param_groups()[0].params())
      weight.data().add_(at::randn_like(weight));
    return SGD::step(std::move(closure));
  }
};

TEST_F(RandomNumbers, ThatInitialiseOrUpdateAPreparedWeightAreAlike) {
  torch::nn::Linear net(4, 3);
  Langevin langevin(net->parameters(), 0.1);
  const auto [model, optimizer] = accelerator->prepare(net, langevin);
  model->reset_parameters();
  EXPECT_EQ(kinds_of(net->weight), 1);
  torch::nn::init::orthogonal_(model->weight);
  EXPECT_EQ(kinds_of(net->weight), 1);
  for (const auto& batch : prepare(at::ones({2 * int64_t{ranks}, 4}), {})) {
    net->bias.data().normal_();
    accelerator->backward(model(batch).sum());
    optimizer.step();
    EXPECT_EQ(kinds_of(at::cat({net->weight.flatten(), net->bias})), 1);
  }
}

TEST_F(RandomNumbers, AreThoseOfTheUnbrokenRunAfterARestartAndDoNotDependOnSaving) {
  const auto run = [&](int saves_at, bool resumes) {
    restart_with();
    set_seed(resumes ? 99 : 5);
    const auto loader = prepare(at::arange(3 * ranks), {.shuffle = true});
    if (resumes) accelerator->resume();
    std::vector<double> draws;
    while (loader.epoch() < 2) {
      for ([[maybe_unused]] const auto& batch : loader) {
        draws.push_back(at::randn({1 + rank}, at::kDouble).sum().item<double>());
        if (std::ssize(draws) == saves_at) accelerator->save_state();
      }
      draws.push_back(at::rand({}).item<double>());
    }
    return draws;
  };
  const auto unbroken = run(-1, false);
  for (const int saves_at : {2, 3}) {
    EXPECT_EQ(run(saves_at, false), unbroken);
    EXPECT_EQ(run(-1, true), std::vector(unbroken.begin() + saves_at, unbroken.end()));
  }
}

TEST_F(RandomNumbers, AreReplayedByRecomputation) {
  const auto gradient = [&](bool recomputes) {
    set_seed(2);
    auto net = make_dropout();
    const auto model = accelerator->prepare(net);
    const auto twice = [&](const at::Tensor& x) { return model(x) * model(x); };
    at::Tensor loss;
    for (const auto& batch : prepare(at::ones({ranks, 2}), {}))
      loss = (recomputes ? checkpoint(twice, batch) : twice(batch)).sum();
    accelerator->backward(loss);
    return net->parameters()[0].grad().clone();
  };
  EXPECT_TRUE(close(gradient(true), gradient(false), 0));
}

TEST_F(RandomNumbers, AgreeAmongRanksThatDivideAModelExceptInsideItsStages) {
  restart_with({.tp_size = ranks});
  set_seed(5);
  for ([[maybe_unused]] const auto& batch : prepare(at::arange(2), {}))
    EXPECT_EQ(kinds_of(at::rand({})), 1);

  restart_with({.pp_size = ranks});
  set_seed(5);
  at::Tensor drawn;
  torch::nn::Sequential stages;
  for (int stage = 0; stage < ranks; ++stage) {
    stages->push_back(torch::nn::Linear(2, 2));
    stages->push_back(torch::nn::Functional([&](const at::Tensor& x) {
      drawn = at::rand({});
      return x;
    }));
  }
  const auto model = accelerator->prepare(stages);
  for (const auto& batch : prepare(at::ones({2, 2}), {})) {
    const auto noise = at::randn_like(batch);
    accelerator->pipeline_step(model, Batch(batch + noise, noise),
                               [](const at::Tensor& output, const at::Tensor& target) {
                                 return (output - target).square().mean();
                               });
    EXPECT_EQ(kinds_of(drawn), ranks);
  }
}

}  // namespace
}  // namespace accel::tests
