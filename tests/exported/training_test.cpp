// An ExportedModel under each strategy. architectures_test.cpp holds the model itself to PyTorch.
#include "exported/exports.hpp"
#include "support/trainer.hpp"

namespace accel::tests {
namespace {

using enum ShardingStrategy;

class ExportedTraining : public CheckpointTest {
 protected:
  void SetUp() override {
    if (!SmallExports::can_be_made()) GTEST_SKIP() << "needs Python's torch";
    static const auto exports = rank == 0 ? std::make_unique<SmallExports>(false) : nullptr;
    file = accelerator->broadcast_object(exports ? exports->path("net.pt2").string() : "");
  }

  [[nodiscard]] Problem problem() const {
    ExportedModel net(file);
    net->to(at::kDouble);
    return {net.ptr(), [net](const Batch& batch, Place) mutable {
              return at::mse_loss(net(batch.data), batch.target);
            }};
  }

  /// The weights after three steps on a batch that is the same on all ranks.
  Named train_briefly(const Options& options) {
    restart_with(options);
    const ExportedModel net(file);
    torch::optim::SGD sgd(net->parameters(), 0.05);
    const auto [model, optimizer] = accelerator->prepare(net, sgd);
    for (int64_t step = 0; step < 3; ++step) {
      const Batch batch = float_batch_at({step}, 8);
      accelerator->backward(at::mse_loss(model(batch.data), batch.target));
      optimizer.step();
      optimizer.zero_grad();
    }
    Named state;
    for (const auto& entry : accelerator->get_state_dict(model)) state[entry.key()] = *entry;
    return state;
  }

  std::string file;
};

TEST_F(ExportedTraining, MatchesOneProcessUnderEveryStrategy) {
  for (const auto strategy : {NO_SHARD, SHARD_OPTIMIZER, SHARD_GRAD_OP, FULL_SHARD, HYBRID_SHARD}) {
    restart_with(sharded(strategy));
    // The last batch has rows for every rank, and so more than one for BatchNorm.
    EXPECT_TRUE(trains_like_one_process(
        {.make_problem = [&] { return problem(); }, .tolerance = 1e-9, .optimizers = {make_sgd}}));
  }
}

TEST_F(ExportedTraining, StaysNearFloat32InEveryPrecision) {
  const Named exact = train_briefly({});
  const at::Tensor start = ExportedModel(file)->named_parameters()["head.weight"];
  const auto moved = (exact.at("head.weight") - start).abs().max().item<double>();
  for (const auto precision : {PrecisionType::BF16, PrecisionType::FP16}) {
    for (const auto level : {AmpLevel::O1, AmpLevel::O2}) {
      for (const auto strategy : {NO_SHARD, FULL_SHARD}) {
        Options options = sharded(strategy, {.mixed_precision = precision, .amp_level = level});
        options.scaler.init_scale = 256;
        const at::Tensor weight = train_briefly(options).at("head.weight");
        EXPECT_TRUE(close(weight, exact.at("head.weight"), moved / 10));
        EXPECT_FALSE(close(weight, exact.at("head.weight"), 1e-7));
      }
    }
  }
}

TEST_F(ExportedTraining, IsWrappedByPythonsClassNames) {
  std::vector<std::string> blocks;
  const auto is_unit = [&](const ModuleSummary& module) {
    if (module.type.ends_with(".Block")) blocks.emplace_back(module.path);
    return false;
  };
  const Named expected = train_briefly({.sharding_strategy = FULL_SHARD, .is_unit = is_unit});
  EXPECT_EQ(blocks, (std::vector<std::string>{"blocks.1", "blocks.0"}));
  EXPECT_TRUE(identical(train_briefly({.sharding_strategy = FULL_SHARD,
                                       .transformer_layer_cls_to_wrap = {{"Block"}}}),
                        expected));
  EXPECT_TRUE(refuses(
      [&] {
        train_briefly(
            {.sharding_strategy = FULL_SHARD, .transformer_layer_cls_to_wrap = {{"Layer"}}});
      },
      {"Layer", "BatchNorm1d, Block"}));
}

TEST_F(ExportedTraining, ResumesOnAnotherStrategyAndIsSavedUnderOtherNames) {
  Named saved;
  for (const auto strategy : {FULL_SHARD, NO_SHARD}) {
    restart_with(sharded(strategy));
    const ExportedModel net(file);
    torch::optim::AdamW adamw(net->parameters());
    const auto [model, optimizer] = accelerator->prepare(net, adamw);
    if (accelerator->resume()) {
      EXPECT_TRUE(
          close(net->named_parameters()["blocks.0.up.weight"], saved.at("blocks.1.up.weight"), 0));
    }
    accelerator->backward(model(float_batch_at({}).data).square().mean());
    optimizer.step();
    accelerator->save_state();
    for (const auto& entry : accelerator->get_state_dict(model)) saved[entry.key()] = *entry;

    const auto head_alone = [](const std::string& name) {
      return name.starts_with("head.") ? std::optional(name.substr(5)) : std::nullopt;
    };
    const auto place = accelerator->project_dir() / "head";
    accelerator->save_model(model, place, {.rename = head_alone});
    const torch::nn::Linear head(6, 3);
    load_checkpoint_in_model(head, place);
    EXPECT_TRUE(close(head->weight, saved.at("head.weight"), 0));
    const auto one_name = [](const std::string&) { return std::optional<std::string>("same"); };
    EXPECT_TRUE(refuses(
        [&, &prepared = model] { accelerator->save_model(prepared, place, {.rename = one_name}); },
        {"rename gives the name same"}));
  }
}

}  // namespace
}  // namespace accel::tests
