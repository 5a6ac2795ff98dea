// Numbering, pruning, failures on one rank, and disks that ranks do not share.
#include <fstream>
#include <semaphore>

#include "checkpoint/storage/manifest.hpp"
#include "support/trainer.hpp"

namespace accel::tests {
namespace {

using detail::FileChange;
using detail::observe_file_changes;

class Commit : public CheckpointTest {
 protected:
  ~Commit() override { observe_file_changes(nullptr); }

  void start(const Options& options = {}) {
    restart_with(options);
    accelerator->register_for_checkpointing(value);
  }
  Path save(int64_t next, const Path& to = {}) {
    value = next;
    return accelerator->save_state(to);
  }
  int64_t resumed() { return accelerator->resume() ? value : -1; }
  [[nodiscard]] Path numbered(int number) const {
    return folder / fmt::format("checkpoints/checkpoint_{}", number);
  }

  void fail_on_last_rank(FileChange::Kind kind) const {
    observe_file_changes([kind, fails = rank == ranks - 1](const FileChange& change) {
      return fails && change.kind == kind ? ENOSPC : 0;
    });
  }

  int64_t value = 0;
};

TEST_F(Commit, NumbersGoOnAfterALoadAndOnlyOurOldestAreRemoved) {
  start({.total_limit = 2});
  EXPECT_EQ(resumed(), -1);
  EXPECT_TRUE(refuses([&] { accelerator->load_state(); }, {"no checkpoint in"}));
  on_first_rank([&] {
    for (const char* name : {"checkpoint_7/mine.txt", "best/mine.txt", "checkpoint_007/mine.txt"}) {
      create_directories((folder / "checkpoints" / name).parent_path());
      std::ofstream(folder / "checkpoints" / name) << "keep";
    }
  });
  EXPECT_EQ(save(8), numbered(8));
  on_first_rank([&] { std::ofstream(numbered(8) / "mine.txt") << "keep"; });
  for (const int number : {9, 10, 11}) save(number);
  EXPECT_EQ(listing(folder / "checkpoints"),
            "best checkpoint_007 checkpoint_10 checkpoint_11 checkpoint_7 checkpoint_8");
  EXPECT_EQ(listing(numbered(8)), "mine.txt");

  start({.project_dir = folder / "another project"});
  accelerator->load_state(numbered(10));
  EXPECT_EQ(value, 10);
  EXPECT_EQ(save(0), accelerator->project_dir() / "checkpoints/checkpoint_11");
  start();
  EXPECT_EQ(resumed(), 11);
}

TEST_F(Commit, ResumeFallsBackToTheLastWholeCheckpointAndKeepsIt) {
  start({.total_limit = 3});
  for (const int number : {0, 1, 2}) save(number);
  on_first_rank([&] {
    flip_byte(numbered(2) / fmt::format("random_states_{}.pkl", ranks - 1), 900);
    remove(numbered(1) / "accel_manifest.json");
  });
  EXPECT_TRUE(
      refuses([&] { accelerator->load_state(); }, {"checkpoint_2/random_states_", "damaged"}));
  const std::string warning = errors_of([&] { EXPECT_EQ(resumed(), 0); });
  if (rank == 0) {
    EXPECT_TRUE(contains(warning, {"resumed from", "checkpoint_0", "checkpoint_2/random_states_",
                                   "accel_manifest.json is missing"}));
  }
  save(3);
  save(4);
  EXPECT_TRUE(exists(numbered(0) / "accel_manifest.json"));
  on_first_rank([&] {
    for (const int number : {0, 3, 4}) remove(numbered(number) / "custom_checkpoint_0.pkl");
  });
  EXPECT_TRUE(
      refuses([&] { resumed(); }, {"no whole checkpoint", "checkpoint_0/custom_checkpoint_0.pkl"}));
}

TEST_F(Commit, ANewerFormatIsRefusedAndNeitherSkippedNorRemoved) {
  start({.total_limit = 2});
  save(0);
  save(1);
  on_first_rank([&] {
    auto manifest =
        detail::find_manifest(detail::FolderView(numbered(1))).value_or(detail::Manifest());
    manifest.version = 3;  // The first that this release does not know.
    std::ofstream(numbered(1) / "accel_manifest.json") << detail::render_manifest(manifest);
  });
  EXPECT_TRUE(refuses([&] { resumed(); }, {"format version 3", "newer accel"}));
  EXPECT_TRUE(refuses([&] { save(2, numbered(1)); }, {"format version 3"}));
  for (const int number : {2, 3, 4}) save(number);
  EXPECT_EQ(listing(folder / "checkpoints"), "checkpoint_1 checkpoint_3 checkpoint_4");
}

TEST_F(Commit, SavingOverAFolderReplacesOnlyTheEarlierCheckpoint) {
  const Path target = folder / "a $name; with 'quotes'";
  on_first_rank([&] {
    create_directories(target);
    std::ofstream(target / "config.json") << "mine";
  });
  for (const auto layout : {StateDictType::SHARDED_STATE_DICT, StateDictType::FULL_STATE_DICT}) {
    restart_with({.state_dict_type = layout});
    const Trainer trainer;
    EXPECT_EQ(accelerator->save_state(target / "."), target);
    accelerator->load_state(target);
  }
  EXPECT_EQ(read_file(target / "config.json"), "mine");
  EXPECT_FALSE(contains(listing(target), {"rank0"}));
  EXPECT_FALSE(contains(listing(target), {".accel"}));
  start();
  EXPECT_TRUE(refuses([&] { save(0, target / "config.json"); }, {"config.json is not a folder"}));
  EXPECT_TRUE(
      refuses([&] { accelerator->load_state(folder / "absent"); }, {"no checkpoint in", "absent"}));
}

TEST_F(Commit, AFailureOnOneRankFailsTheCallOnAll) {
  start({.total_limit = 1});
  save(1);
  fail_on_last_rank(FileChange::Kind::Write);
  EXPECT_TRUE(refuses([&] { save(2); }, {"No space left", "cannot write"}));
  observe_file_changes(nullptr);
  {
    const auto hook = accelerator->register_save_state_pre_hook([&](const Path& /*stage*/) {
      if (rank == ranks - 1) throw Error("the hook gave up");
    });
    EXPECT_TRUE(refuses([&] { save(3); }, {"the hook gave up"}));
  }
  EXPECT_EQ(resumed(), 1);
  EXPECT_EQ(listing(folder / "checkpoints"), "checkpoint_0");
}

TEST_F(Commit, AWriterThatFailsWhileShardsAreGatheredHangsNobody) {
  restart_with(sharded(ShardingStrategy::FULL_SHARD));
  Trainer trainer;
  trainer.train(1);
  observe_file_changes([](const FileChange& change) {
    return change.kind == FileChange::Kind::Write && change.path.filename() == SAFE_WEIGHTS_NAME
               ? EIO
               : 0;
  });
  EXPECT_TRUE(
      refuses([&] { accelerator->save_state(); }, {"model.safetensors", "Input/output error"}));
  observe_file_changes(nullptr);
  trainer.train(2);
  accelerator->load_state(accelerator->save_state());
}

TEST_F(Commit, SavingOnTheMainRankAloneIsAnErrorThatNamesTheOthers) {
  ACCEL_REQUIRE_RANKS(2);
  EXPECT_TRUE(refuses(
      [&] {
        rank == 0 ? static_cast<void>(accelerator->save_state()) : accelerator->wait_for_everyone();
      },
      {"rank 0: save_state()", ranks == 2 ? "rank 1: wait_for_everyone" : "ranks 1-"}));
}

TEST_F(Commit, ABackgroundSaveRecordsTheValuesAtItsCall) {
  restart_with(sharded(ShardingStrategy::FULL_SHARD, {.async_save = true}));
  Trainer trainer;
  trainer.train(1);
  std::binary_semaphore may_write(0);
  observe_file_changes([&](const FileChange& change) {
    if (change.kind != FileChange::Kind::Create) return 0;
    if (!may_write.try_acquire_for(std::chrono::minutes(1))) return ETIMEDOUT;
    may_write.release();
    return 0;
  });
  const Named expected = trainer.state();
  const Path saved = accelerator->save_state();
  trainer.train(4);  // With collectives, while the save is stuck in the middle of its own.
  EXPECT_FALSE(exists(saved));
  accelerator->wait_for_everyone();
  may_write.release();
  accelerator->load_state(saved);
  observe_file_changes(nullptr);
  EXPECT_TRUE(identical(trainer.state(), expected));
}

TEST_F(Commit, ABackgroundFailureSurfacesOnceAtTheNextSaveOrWait) {
  start({.total_limit = 1, .async_save = true});
  save(1);
  accelerator->wait_for_save();
  fail_on_last_rank(FileChange::Kind::Close);
  save(2);
  EXPECT_TRUE(refuses([&] { save(3); }, {"No space left"}));
  save(4);
  EXPECT_TRUE(refuses([&] { accelerator->wait_for_save(); }, {"No space left"}));
  EXPECT_EQ(resumed(), 1);
}

// Each rank's project folder stands for a host's disk.
class OwnDisks : public Commit {
 protected:
  void SetUp() override { ACCEL_REQUIRE_RANKS(2); }
  [[nodiscard]] Path disk(int owner) const { return folder / std::to_string(owner); }
  [[nodiscard]] Options local(Options options = {}) const {
    options.project_dir = disk(rank / (ranks / 2));
    options.save_on_each_node = true;
    return options;
  }
};

TEST_F(OwnDisks, AreRefusedAtTheSaveWithoutTheOption) {
  start({.project_dir = disk(rank)});
  EXPECT_TRUE(refuses([&] { save(0); }, {"save_on_each_node"}));
}

TEST_F(OwnDisks, HoldAllThatTheirRanksNeed) {
  using enum ShardingStrategy;
  using enum StateDictType;
  for (const auto& [strategy, layout] : {std::pair(NO_SHARD, SHARDED_STATE_DICT),
                                         {HYBRID_SHARD, FULL_STATE_DICT},
                                         {FULL_SHARD, SHARDED_STATE_DICT}}) {
    const Options options = local(sharded(strategy, {.total_limit = 1, .state_dict_type = layout}));
    Named expected;
    for (const uint64_t seed : {0, 1}) {
      restart_with(options);
      Trainer trainer({.seed = seed});
      if (seed == 1) accelerator->resume();
      trainer.train(4, [&] {
        if (trainer.updates <= 2) accelerator->save_state();
      });
      if (seed == 0) expected = trainer.state();
      EXPECT_TRUE(identical(trainer.state(), expected));
    }
  }
  EXPECT_EQ(listing(accelerator->project_dir() / "checkpoints"),
            "checkpoint_1 checkpoint_3 checkpoint_5");

  restart_with(local());
  Trainer whole;  // NOLINT(*-const-correctness): a load changes it.
  EXPECT_TRUE(refuses([&] { accelerator->resume(); }, {"other hosts' disks", ".safetensors"}));
  on_first_rank([&] {
    using enum std::filesystem::copy_options;
    for (const auto& name : detail::names_in(folder))
      copy(folder / name, folder / "all", recursive | skip_existing);
  });
  accelerator->load_state(folder / "all/checkpoints/checkpoint_5");
  EXPECT_EQ(whole.updates, 2);
}

TEST_F(OwnDisks, SurviveACommitThatReachedOnlySome) {
  start(local());
  const Path named = accelerator->project_dir() / "last";
  save(1);
  save(1, named);
  observe_file_changes([&](const FileChange& change) {
    return rank > 0 && change.kind == FileChange::Kind::Rename ? EIO : 0;
  });
  EXPECT_TRUE(refuses([&] { save(2); }, {"cannot rename"}));
  EXPECT_TRUE(refuses([&] { save(2, named); }, {"cannot rename"}));
  fail_on_last_rank(FileChange::Kind::Write);
  EXPECT_TRUE(refuses([&] { save(3, named); }, {"No space left"}));
  observe_file_changes(nullptr);
  EXPECT_EQ(resumed(), 1);
  accelerator->load_state(named);
  EXPECT_EQ(value, 2);
  save(4, named);
  accelerator->load_state(named);
  EXPECT_EQ(value, 4);
}

TEST_F(OwnDisks, ThatTurnOutToBeOneHaveOneCommitter) {
  start({.save_on_each_node = true});
  save(1);
  EXPECT_EQ(resumed(), 1);
  EXPECT_FALSE(contains(read_file(numbered(0) / "accel_manifest.json"), {"remote"}));
}

}  // namespace
}  // namespace accel::tests
