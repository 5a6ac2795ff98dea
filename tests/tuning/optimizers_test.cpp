// The optimizers of <accel/optimizers.hpp> on every kind of mesh. references_test.cpp has their
// arithmetic.
#include "support/untouched.hpp"

namespace accel::tests {
namespace {

using enum ShardingStrategy;

class OwnOptimizers : public UntouchedTest {
 protected:
  static std::vector<MakeOptimizer> every_kind() {
    const auto muon = [](Weights weights) {
      std::erase_if(weights, [](const at::Tensor& weight) { return weight.dim() != 2; });
      return std::make_unique<Muon>(weights, MuonOptions(0.02));
    };
    return {muon, maker<AdamWScheduleFree>(AdamWScheduleFreeOptions(0.01).warmup_steps(2)),
            maker<SGDScheduleFree>(SGDScheduleFreeOptions(0.01).weight_decay(0.1)),
            maker<Lomo>(LomoOptions(0.01).weight_decay(0.1)), maker<AdaLomo>(AdaLomoOptions(0.02))};
  }

  static std::shared_ptr<TokenModel> make_model() {
    torch::manual_seed(0);
    auto model = decoder()();
    model->to(at::kDouble);
    return model;
  }

  static void step_plainly(TokenModel& model, torch::optim::Optimizer& optimizer,
                           const Batch& batch) {
    model.zero_grad();
    sequence_loss(model.forward(batch.data), batch.target).backward();
    optimizer.step();
  }

  [[nodiscard]] AssertionResult has_weights_of(const auto& model, const TokenModel& plain) const {
    for (const auto& entry : accelerator->get_state_dict(model)) {
      if (auto same = close(*entry, plain.named_parameters()[entry.key()], 1e-8); !same)
        return same << " (" << entry.key() << ")";
    }
    return AssertionResult(true);
  }
};

TEST_F(OwnOptimizers, ResumeFromMeshToMeshAndKeepTheirStateSharded) {
  const detail::TemporaryFolder own;
  const std::filesystem::path folder = accelerator->broadcast_object(own.path().string());
  for (const MakeOptimizer& make : every_kind()) {
    const auto plain = make_model();
    plain->to(
        device());  // Muon multiplies in bf16, which each kind of device rounds in its own way.
    const auto plain_optimizer = make(plain->parameters());
    int64_t index = 0;
    for (Options options : {Options{.sharding_strategy = FULL_SHARD},
                            Options{.sharding_strategy = SHARD_GRAD_OP, .tp_size = 2},
                            Options{.tp_size = ranks / 2, .pp_size = 2}, Options{}}) {
      if (index % 2 == 0) options.state_dict_type = StateDictType::SHARDED_STATE_DICT;
      restart(options);
      net = make_model();
      const auto stepper = make(net->parameters());
      const auto [model, optimizer] = accelerator->prepare(net, *stepper);
      if (index > 0) accelerator->load_state(folder / "checkpoint");
      optimizer.train();
      const Batch all = sequences_at(index++, 8);
      const std::string warnings = errors_of([&, trained = model, stepped = optimizer] {
        accelerator->pipeline_step(trained, own_rows(all), sequence_loss);
        stepped.step();
        net->zero_grad();
      });
      EXPECT_EQ(warnings.find("whole weights"), std::string::npos) << warnings;
      optimizer.eval();
      accelerator->save_state(folder / "checkpoint");
      detail::set_train_mode(*plain_optimizer, true);
      step_plainly(*plain, *plain_optimizer, {on_device(all.data), on_device(all.target)});
      detail::set_train_mode(*plain_optimizer, false);
      ASSERT_TRUE(has_weights_of(model, *plain)) << index;
    }
  }
  accelerator->wait_for_everyone();
}

TEST_F(OwnOptimizers, LomoBackwardHoldsNoGradientsWhereItCan) {
  for (const auto& [options, is_fused] :
       {std::pair(Options{}, true),
        {Options{.activation_checkpointing = true, .tp_size = 2}, true},
        {Options{.cp_size = 2}, true},
        {Options{.sharding_strategy = FULL_SHARD}, false}}) {
    restart(options);
    const auto plain = make_model();
    AdaLomo plain_optimizer(plain->parameters(), 0.02);
    net = make_model();
    AdaLomo lomo(net->parameters());
    const auto [model, optimizer] = accelerator->prepare(net, lomo);
    const at::Tensor last = net->named_parameters()["blocks.3.down.weight"];
    bool has_freed = true;
    for (int64_t index = 0; index < 3; ++index) {
      const Batch all = sequences_at(index, 8);
      const Batch rows = own_rows(all);
      const at::Tensor loss = sequence_loss(model(rows.data), rows.target);
      const auto hook = net->parameters()[0].register_hook(
          [&](const at::Tensor& /*gradient*/) { has_freed = has_freed && !last.grad().defined(); });
      accelerator->lomo_backward(loss, 0.02);
      net->parameters()[0].remove_hook(hook);
      step_plainly(*plain, plain_optimizer, all);
    }
    EXPECT_TRUE(has_freed || !is_fused);
    EXPECT_TRUE(has_weights_of(model, *plain));
  }
}

TEST_F(OwnOptimizers, SaveAndLoadThemselves) {
  for (const MakeOptimizer& make : every_kind()) {
    const auto first = make_model();
    auto second = make_model();
    const auto optimizer = make(first->parameters());
    const auto loaded = make(second->parameters());
    step_plainly(*first, *optimizer, sequences_at(0, 8));
    std::stringstream weights;
    std::stringstream state;
    torch::save(first, weights);
    torch::save(*optimizer, state);
    torch::load(second, weights);
    torch::load(*loaded, state);
    step_plainly(*first, *optimizer, sequences_at(1, 8));
    step_plainly(*second, *loaded, sequences_at(1, 8));
    EXPECT_TRUE(close(second->parameters()[1], first->parameters()[1], 0));
  }
}

TEST_F(OwnOptimizers, NameWhatTheyCannotDo) {
  net = make_model();
  EXPECT_TRUE(refuses([&] { const Muon muon(net->parameters()); }, {"only matrices", "AdamW"}));
  EXPECT_TRUE(refuses(
      [&] { const SGDScheduleFree sgd(net->parameters(), SGDScheduleFreeOptions().momentum(0)); },
      {"momentum cannot be 0"}));
  restart({.sharding_strategy = FULL_SHARD});
  SGDScheduleFree sgd(net->parameters(), 0.01);
  const auto [model, optimizer] = accelerator->prepare(net, sgd);
  const Batch rows = own_rows(sequences_at(0, 8));
  EXPECT_TRUE(
      refuses([&, trained = model] { accelerator->lomo_backward(trained(rows.data).sum()); },
              {"accel::Lomo"}));
  accelerator->pipeline_step(model, rows, sequence_loss);
  optimizer.step();
  EXPECT_TRUE(refuses([&] { sgd.eval(); }, {"the prepared optimizer"}));
  optimizer.eval();
  EXPECT_TRUE(refuses([stepped = optimizer] { stepped.step(); }, {"train() first"}));
}

}  // namespace
}  // namespace accel::tests
