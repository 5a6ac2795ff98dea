// What a DeepSpeed or Megatron config says of the program takes effect, or is refused.
#include <accel/schedules.hpp>

#include <torch/torch.h>

#include <cstdlib>

#include "base/text.hpp"
#include "config/schema.hpp"
#include "support/command.hpp"

namespace accel::tests {
namespace {

class StatedByAConfig : public FileTest {
 protected:
  using AddSchedule =
      std::function<std::unique_ptr<torch::optim::LRScheduler>(torch::optim::Optimizer&)>;

  /// Makes an Accelerator with the variables by which the launcher hands on these keys.
  void start(const Shown& keys, const Options& options = {},
             std::string_view section = detail::deepspeed_json) {
    const auto variable = [&](const std::string& key) {
      return detail::key_named(detail::join_path(section, key)).variable();
    };
    accelerator.reset();
    for (const auto& [key, value] : keys) setenv(variable(key).c_str(), value.c_str(), 1);
    accelerator = std::make_unique<Accelerator>(options);
    for (const auto& [key, value] : keys) unsetenv(variable(key).c_str());
  }

  static auto loader_with(DataLoaderOptions options) {
    return DataLoader(torch::data::datasets::TensorDataset(torch::ones({240, 1}))
                          .map(torch::data::transforms::Stack<torch::data::TensorExample>()),
                      std::move(options));
  }

  /// Returns the rate of each update, as seen in the weight. Its gradient is 1.
  std::vector<double> train(
      int updates, DataLoaderOptions batches = {.batch_size = 4},
      const AddSchedule& add_schedule = {}, const std::function<void()>& before = [] {},
      const std::function<void()>& after = [] {}) {
    const auto weight = torch::zeros({}, at::TensorOptions(at::kDouble).requires_grad(true));
    torch::optim::SGD sgd({weight}, 0.5);
    const auto schedule = add_schedule ? add_schedule(sgd) : nullptr;
    const auto [optimizer, loader] = accelerator->prepare(sgd, loader_with(std::move(batches)));
    std::optional<PreparedScheduler> scheduler;
    if (schedule) scheduler = accelerator->prepare(*schedule);
    before();
    std::vector<double> rates;
    for ([[maybe_unused]] const auto& batch : loader) {
      {
        const auto scope = accelerator->accumulate();
        const auto earlier = weight.item<double>();
        accelerator->backward(weight * 1);
        optimizer.step();
        if (scheduler) scheduler->step();
        optimizer.zero_grad();
        if (accelerator->sync_gradients()) rates.push_back(earlier - weight.item<double>());
      }
      if (std::ssize(rates) == updates) break;
    }
    after();
    return rates;
  }

  static AssertionResult are(const std::vector<double>& rates, const std::vector<double>& wanted) {
    return close(at::tensor(rates), at::tensor(wanted), 1e-6);
  }

  static std::unique_ptr<torch::optim::LRScheduler> linear(torch::optim::Optimizer& optimizer) {
    return std::make_unique<LinearDecayLR>(optimizer,
                                           DecayOptions{.total_steps = 4, .warmup_steps = 2});
  }

  std::unique_ptr<Accelerator> accelerator;
  const Shown decay{
      {"scheduler.type", "WarmupDecayLR"},       {"scheduler.params.warmup_num_steps", "2"},
      {"scheduler.params.total_num_steps", "6"}, {"scheduler.params.warmup_max_lr", "auto"},
      {"scheduler.params.warmup_min_lr", "0.1"}, {"scheduler.params.warmup_type", "linear"}};
};

TEST_F(StatedByAConfig, AnOptimizerMustBeOfItsTypeWithItsOptions) {
  using namespace torch::optim;
  const std::vector weights{torch::ones({2}, at::requires_grad())};
  const auto prepares = [&](auto optimizer) { static_cast<void>(accelerator->prepare(optimizer)); };
  start({{"optimizer.type", "Adam"},
         {"optimizer.params.betas", "0.9,0.95"},
         {"optimizer.params.weight_decay", "0.1"}});
  prepares(AdamW(weights, AdamWOptions().betas({0.9, 0.95}).weight_decay(0.1F)));
  EXPECT_TRUE(refuses([&] { prepares(SGD(weights, 0.1)); }, {"optimizer.type is Adam", "is SGD"}));
  EXPECT_TRUE(refuses([&] { prepares(Adam(weights, AdamOptions().weight_decay(0.1))); },
                      {"decays weights as AdamW"}));
  EXPECT_TRUE(refuses([&] { prepares(AdamW(weights, AdamWOptions().weight_decay(0.1))); },
                      {"optimizer.params.betas is 0.9,0.95", "0.999"}));
  start({{"optimizer.type", "AdamW"}});
  prepares(Adam(weights));
}

TEST_F(StatedByAConfig, TheRateMustBeTheOptimizersOwnBeforeAnyWarmUp) {
  start({{"optimizer.params.lr", "0.5"}});
  EXPECT_TRUE(are(train(3, {}, linear), {0, 0.25, 0.5}));
  start({{"optimizer.params.lr", "0.01"}});
  EXPECT_TRUE(refuses([&] { train(1); }, {"optimizer.params.lr is 0.01", "program's is 0.5"}));
}

// The numbers follow deepspeed/runtime/lr_schedules.py, whose count starts after the first update.
TEST_F(StatedByAConfig, AScheduleWithLengthsRunsAsInDeepSpeed) {
  start(decay, {.gradient_accumulation_steps = 2});
  EXPECT_TRUE(are(train(9), {0.1, 0.1, 0.3, 0.5, 0.4, 0.3, 0.2, 0.1, 0.1}));
  start({{"scheduler.type", "WarmupLR"},
         {"scheduler.params.warmup_num_steps", "4"},
         {"scheduler.params.warmup_max_lr", "2"}});
  EXPECT_TRUE(are(train(6), {0, 0, 1, std::log2(3), 2, 2}));
  start({{"scheduler.type", "WarmupCosineLR"},
         {"scheduler.params.warmup_num_steps", "2"},
         {"scheduler.params.total_num_steps", "5"},
         {"scheduler.params.cos_min_ratio", "0.2"}});
  EXPECT_TRUE(are(train(7), {0, 0, 0.5, 0.4, 0.2, 0.1, 0.1}));
  EXPECT_TRUE(refuses([&] { train(1, {}, linear); }, {"prepared a scheduler as well"}));
  start(decay);
  EXPECT_TRUE(refuses([&] { train(1, {}, linear); }, {"a warm-up of the program's own"}));
}

TEST_F(StatedByAConfig, ThatScheduleGoesOnAfterALoad) {
  start(decay);
  const std::string folder = accelerator->gather_object(temp_dir().string()).front() + "/saved";
  train(4, {}, {}, [] {}, [&] { accelerator->save_state(folder); });
  start(decay);
  EXPECT_TRUE(are(train(2, {}, {}, [&] { accelerator->load_state(folder); }), {0.4, 0.3}));
  accelerator->wait_for_everyone();
}

TEST_F(StatedByAConfig, AScheduleOfAutoLengthsNeedsTheProgramsOfThatKind) {
  Shown keys{{"scheduler.type", "WarmupDecayLR"},
             {"scheduler.params.warmup_num_steps", "auto"},
             {"scheduler.params.total_num_steps", "auto"}};
  start(keys);
  EXPECT_TRUE(are(train(4, {}, linear), {0, 0.25, 0.5, 0.25}));
  EXPECT_TRUE(refuses([&] { train(1); }, {"prepared no accel::LinearDecayLR"}));
  keys["scheduler.params.warmup_num_steps"] = "100";
  start(keys);
  EXPECT_TRUE(refuses([&] { train(1, {}, linear); }, {"warmup_num_steps is 100"}));
}

TEST_F(StatedByAConfig, BatchSizesMustBeThoseOfTheTrainingLoader) {
  const int64_t ranks = detail::launched_ranks();
  const Shown total{{"train_batch_size", std::to_string(ranks * 4 * 3)}};
  start(total, {.gradient_accumulation_steps = 3});
  const auto for_evaluation = accelerator->prepare(loader_with({.batch_size = 7}));
  EXPECT_TRUE(are(train(1), {0.5}));
  EXPECT_TRUE(are(train(1, {.batch_size = 4 * ranks, .split_batches = true}), {0.5}));
  start(total);
  EXPECT_TRUE(refuses([&] { train(1); }, {"train_batch_size", "gradient_accumulation_steps 1"}));
  start({{"train_micro_batch_size_per_gpu", "8"}});
  EXPECT_TRUE(refuses([&] { train(1); }, {"per_gpu is 8", "gives each rank 4"}));
}

TEST_F(StatedByAConfig, MegatronsMicroBatchesAreEachOneBatchOfTheLoader) {
  start({{"num_micro_batches", "3"}}, {}, "megatron_lm_config");
  const auto loader = accelerator->prepare(accelerator->prepare(loader_with({.batch_size = 4})));
  EXPECT_EQ((*loader.begin()).data.size(0), 12);
}

}  // namespace
}  // namespace accel::tests
