// Nothing deletes or overwrites the last good checkpoint, another run's, or a user's file.
#include <fstream>

#include "support/trainer.hpp"

namespace accel::tests {
namespace {

class Keeping : public CheckpointTest {
 protected:
  void start(const Options& options = {}) {
    model.reset();
    restart_with(options);
    net = torch::nn::Linear(2, 2);
    net->register_buffer("mask", torch::full({2}, mask));
    model = std::make_unique<PreparedModel<torch::nn::Linear>>(accelerator->prepare(net));
  }
  void fill(double value) {
    accelerator->summon_full_params(*model, [&] { net->bias.detach()[1] = value; });
  }
  Path save(double value, const Path& to = {}) {
    fill(value);
    const Path saved = accelerator->save_state(to);
    accelerator->wait_for_save();
    return saved;
  }
  static double stored_in(const Path& path) {
    const torch::nn::Linear plain(2, 2);
    load_checkpoint_in_model(plain, path, {.strict = false});
    return plain->bias[1].item<double>();
  }
  [[nodiscard]] Path numbered(int number) const {
    return folder / fmt::format("checkpoints/checkpoint_{}", number);
  }
  [[nodiscard]] std::string kept() const { return listing(folder / "checkpoints"); }

  float mask = 0;
  torch::nn::Linear net{nullptr};
  std::unique_ptr<PreparedModel<torch::nn::Linear>> model;
};

TEST_F(Keeping, ADivergedRunKeepsItsLastFiniteCheckpointAcrossRestarts) {
  mask = -INFINITY;
  const Options options = sharded(
      ShardingStrategy::FULL_SHARD,
      {.total_limit = 1, .state_dict_type = StateDictType::SHARDED_STATE_DICT, .async_save = true});
  start(options);
  for (const double value : {1.0, 2.0, double{NAN}, double{NAN}}) save(value);
  EXPECT_EQ(kept(), "checkpoint_1 checkpoint_3");
  start({.total_limit = 1});
  const std::string warning = errors_of([&] { accelerator->resume(); });
  EXPECT_EQ(static_cast<bool>(contains(warning, {"checkpoint_3 holds NaN"})), rank == 0);
  save(INFINITY);
  EXPECT_EQ(kept(), "checkpoint_1 checkpoint_4");
  EXPECT_EQ(stored_in(numbered(1)), 2);
  save(3);
  EXPECT_EQ(kept(), "checkpoint_5");
}

TEST_F(Keeping, AFiniteCheckpointThatIsDamagedDoesNotCount) {
  start({.total_limit = 2});
  save(1);
  save(2);
  on_first_rank([&] { flip_byte(numbered(1) / SAFE_WEIGHTS_NAME, 20); });
  save(NAN);
  save(NAN);
  EXPECT_EQ(kept(), "checkpoint_0 checkpoint_2 checkpoint_3");
}

TEST_F(Keeping, ADivergedStateNeverOverwritesAGoodOne) {
  start();
  save(1, folder / "last");
  EXPECT_TRUE(refuses([&] { save(NAN, folder / "last"); }, {"holds NaN", "another folder"}));
  EXPECT_TRUE(refuses([&] { save(-INFINITY, folder / "last"); }, {"infinite"}));
  EXPECT_EQ(stored_in(folder / "last"), 1);
  EXPECT_TRUE(std::isnan(stored_in(save(NAN, folder / "broken"))));
  std::vector<double> losses{NAN};
  accelerator->register_for_checkpointing(losses);
  EXPECT_EQ(stored_in(save(2, folder / "last")), 2);
}

struct NestedState {
  [[nodiscard]] StateDict state_dict() const {
    c10::IValue value = torch::ones({1});
    for (int level = 0; level < depth; ++level) value = c10::ivalue::Tuple::create({value});
    return {{"value", value}};
  }
  void load_state_dict(const StateDict& /*state*/) { ++loads; }
  int depth = 1;
  int loads = 0;
};

TEST_F(Keeping, AStateThatCouldNotBeLoadedIsRefusedWhenSaved) {
  start({.total_limit = 1});
  NestedState nested;
  accelerator->register_for_checkpointing(nested);
  save(1);
  for (const int depth : {64, 1000}) {
    nested.depth = depth;
    EXPECT_TRUE(refuses([&] { save(2); }, {"nested"}));
  }
  EXPECT_TRUE(accelerator->resume());
  EXPECT_EQ(nested.loads, 1);
}

TEST_F(Keeping, ARunPrunesOnlyItsOwnLine) {
  start({.total_limit = 2});
  for (const int value : {0, 1}) save(value);
  start({.total_limit = 1});
  for (const int value : {2, 3}) save(value);
  EXPECT_EQ(kept(), "checkpoint_0 checkpoint_1 checkpoint_3");
  start({.total_limit = 1});
  accelerator->resume();
  save(4);
  EXPECT_EQ(kept(), "checkpoint_0 checkpoint_1 checkpoint_4");

  start({.total_limit = 1});
  accelerator->load_state(numbered(0));  // A branch, and not the heir.
  save(5);
  EXPECT_EQ(kept(), "checkpoint_0 checkpoint_1 checkpoint_4 checkpoint_5");

  start({.total_limit = 1});
  accelerator->resume();
  // The job that it resumed from was still running.
  on_first_rank([&] { copy(numbered(5), numbered(6)); });
  save(7);
  EXPECT_TRUE(exists(numbered(6)));
}

TEST_F(Keeping, AUsersFileOfTheSameNameIsNotOverwritten) {
  start();
  for (const char* name : {"model.safetensors", "random_states_0.pkl", "accel_manifest.json"}) {
    on_first_rank([&] { std::ofstream(folder / name) << "mine"; });
    EXPECT_TRUE(refuses([&] { save(1, folder); }, {name, "another folder"}));
    EXPECT_EQ(read_file(folder / name), "mine");
    on_first_rank([&] { remove(folder / name); });
  }
  accelerator->save_model(*model, folder);
  EXPECT_EQ(stored_in(save(1, folder)), 1);
}

TEST_F(Keeping, AnExportIsRefusedWhereALoadWouldTakeOtherWeights) {
  start({.state_dict_type = StateDictType::SHARDED_STATE_DICT});
  const Path saved = save(1);
  accelerator->save_model(*model, saved);
  accelerator->save_model(*model, folder / "export");
  fill(2);
  EXPECT_TRUE(refuses([&] { accelerator->save_model(*model, saved); },
                      {"a checkpoint with other weights"}));
  EXPECT_TRUE(refuses(
      [&] { accelerator->save_model(*model, folder / "export", {.safe_serialization = false}); },
      {"model.safetensors with other weights"}));
}

TEST_F(Keeping, ALinkThatLeadsNowhereIsNoReasonToStartAfresh) {
  start();
  for (const Path& link : {folder / "checkpoints", numbered(3)}) {
    on_first_rank([&] {
      create_directories(link.parent_path());
      create_directory_symlink(folder / "unmounted", link);
    });
    EXPECT_TRUE(refuses([&] { accelerator->resume(); }, {link.native(), "link to", "unmounted"}));
    if (link != numbered(3)) on_first_rank([&] { remove(link); });
  }
  save(4);
  EXPECT_TRUE(accelerator->resume());
}

TEST_F(Keeping, RewrittenFilesKeepTheirPermissions) {
  using std::filesystem::perms;
  constexpr perms secret = perms::owner_read | perms::owner_write;
  start();
  const std::vector files{folder / "state/model.safetensors", folder / "state/accel_manifest.json",
                          folder / "export/model.safetensors"};
  for (const int value : {1, 2}) {
    save(value, folder / "state");
    accelerator->save_model(*model, folder / "export");
    if (value == 2) break;
    on_first_rank([&] {
      for (const Path& file : files) permissions(file, secret);
    });
  }
  for (const Path& file : files) EXPECT_EQ(status(file).permissions(), secret) << file;
}

// An optimizer that keeps its velocity in a member.
struct HeavyBall : torch::optim::Optimizer {
  explicit HeavyBall(const Weights& weights)
      : Optimizer(weights, std::make_unique<torch::optim::SGDOptions>(1)) {}
  at::Tensor step(LossClosure /*closure*/) override { return velocity += 1; }
  at::Tensor velocity = torch::zeros({1});
};

struct SavedHeavyBall : HeavyBall {
  using HeavyBall::HeavyBall;
  void save(torch::serialize::OutputArchive& archive) const override {
    archive.write("v", velocity);
  }
  void load(torch::serialize::InputArchive& archive) override { archive.read("v", velocity); }
};

struct AveragingSgd : torch::optim::SGD {
  explicit AveragingSgd(const Weights& weights) : SGD(weights, 1) {}
  Weights averages;
};

struct Standstill : torch::optim::Optimizer {
  explicit Standstill(const Weights& weights)
      : Optimizer(weights, std::make_unique<torch::optim::SGDOptions>(1)) {}
  at::Tensor step(LossClosure /*closure*/) override { return {}; }
};

TEST_F(Keeping, AnOptimizerWithMembersThatItDoesNotSaveIsRefused) {
  const auto is_refused = [&](auto& plain) {
    const auto optimizer = accelerator->prepare(plain);
    accelerator->backward((*model)(torch::ones({2})).sum());
    optimizer.step();
    return refuses([&] { accelerator->save_state(); }, {"Implement its save() and load()"});
  };
  start();
  HeavyBall unsaved(net->parameters());
  EXPECT_TRUE(is_refused(static_cast<torch::optim::Optimizer&>(unsaved)));
  EXPECT_TRUE(is_refused(unsaved));
  AveragingSgd derived(net->parameters());
  EXPECT_TRUE(is_refused(derived));
  Standstill stateless(net->parameters());
  EXPECT_FALSE(is_refused(stateless));
  SavedHeavyBall saved(net->parameters());
  EXPECT_FALSE(is_refused(saved));

  SavedHeavyBall resumed(net->parameters());
  const auto optimizer = accelerator->prepare(resumed);
  accelerator->resume();
  EXPECT_EQ(resumed.velocity.item<double>(), 1);
}

}  // namespace
}  // namespace accel::tests
