// Whole jobs that are killed, and the commands that look at what they leave.
#include <unistd.h>

#include <random>

#include "support/command.hpp"
#include "support/trainer.hpp"
#include "torch_internals/private_members.hpp"

namespace accel::tests {
namespace {

/// The last one that the output gives, or `otherwise`.
std::string figure(const std::string& output, const std::string& name,
                   const std::string& otherwise = "") {
  const size_t found = output.rfind(name + "=");
  if (found == std::string::npos) return otherwise;
  const size_t begin = found + name.size() + 1;
  return output.substr(begin, output.find_first_of(" \n", begin) - begin);
}

class Jobs : public CommandTest {
 protected:
  static Words job(Words flags, const Words& arguments, const std::string& ranks = "2") {
    flags.insert(flags.begin(), {command_path(), "launch", "--cpu", "--num_processes", ranks});
    flags.emplace_back(CHECKPOINT_PROGRAM);
    flags.insert(flags.end(), arguments.begin(), arguments.end());
    return flags;
  }

  /// Kills rank 0, which is the one that commits, some time after it has resumed and then saved so
  /// often.
  std::string run_and_kill(const Words& words, int saves, int milliseconds) {
    constexpr const char* script = R"(saves=$1 delay=$2; shift 2; "$@" | {
      read -r first && echo "$first" || exit
      while ((saves--)) && read -r line; do echo "$line"; done
      sleep "$delay"; kill -KILL "${first##*pid=}"; cat; })";
    Words shell{
        "bash", "-c", script, "bash", std::to_string(saves), fmt::format("{}e-3", milliseconds)};
    shell.insert(shell.end(), words.begin(), words.end());
    return run(shell).output;
  }
};

TEST_F(Jobs, ThatAreKilledAtRandomEndAsIfTheyHadNotBeen) {
  std::mt19937 random(3);
  for (const auto& [strategy, layout, in_background] :
       {std::tuple("NO_SHARD", "FULL_STATE_DICT", "false"),
        {"FULL_SHARD", "SHARDED_STATE_DICT", "false"},
        {"FULL_SHARD", "FULL_STATE_DICT", "true"}}) {
    if (strategy == std::string("NO_SHARD") && !detail::runs_slow_tests()) continue;
    const Words flags{"--sharding_strategy", strategy,      "--state_dict_type", layout,
                      "--async_save",        in_background, "--total_limit",     "1"};
    const auto in = [&](const std::string& project, int64_t updates) {
      Words own = flags;
      own.insert(own.end(), {"--project_dir", project});
      return job(own, {std::to_string(updates)});
    };
    const std::string project = fmt::format("{} {}", strategy, layout);
    const int64_t unfinished = in_background == std::string("true") ? 1 : 0;
    int64_t durable = 0;
    for (int kill = detail::runs_slow_tests() ? 0 : 2; kill < 4; ++kill) {
      const std::string output = run_and_kill(in(project, 100'000), kill == 2 ? 2 : 0,
                                              10 + static_cast<int>(random() % 80));
      const int64_t start = std::stoll(figure(output, "start", "-1"));
      ASSERT_GE(start, durable) << output;
      durable = std::max<int64_t>(start, std::stoll(figure(output, "saved", "0")) - unfinished);
    }
    const auto resumed = run(in(project, durable + 5));
    ASSERT_TRUE(succeeded(resumed));
    EXPECT_GE(std::stoll(figure(resumed.output, "start")), std::max<int64_t>(durable, 1));
    EXPECT_EQ(figure(resumed.output, "digest"),
              figure(run(in("whole " + project, durable + 5)).output, "digest", "none"));
    EXPECT_EQ(listing(temp_dir() / project / "checkpoints"),
              fmt::format("checkpoint_{}", durable + 4));
  }
}

TEST_F(Jobs, WaitForABackgroundSaveAtTheirEndAndFailIfItDid) {
  for (const char* ranks : {"1", "2"}) {
    const Words flags{"--async_save", "true", "--project_dir", ranks};
    for (const char* mode : {"full_disk", "full_disk_exit"}) {
      const bool is_paired = (ranks == std::string("1")) == (mode == std::string("full_disk"));
      if (!is_paired && !detail::runs_slow_tests()) continue;
      const auto result = run(job(flags, {"1", mode}, ranks));
      EXPECT_EQ(result.exit_code, 1);
      EXPECT_TRUE(contains(result.errors, {"No space left", "the last checkpoint was not saved"}));
    }
    EXPECT_TRUE(succeeded(run(job(flags, {"1", "exit"}, ranks))));
    EXPECT_EQ(listing(temp_dir() / ranks / "checkpoints"), "checkpoint_0");
  }
}

TEST_F(Jobs, DoNotShareAProjectButNameTheJobThatHasIt) {
  const Words second{
      command_path(), "launch",           "--cpu", "--num_processes", "1", "--project_dir",
      "~/run",        CHECKPOINT_PROGRAM, "9"};
  {
    Accelerator accelerator({.project_dir = temp_dir() / "run"});
    Trainer trainer;
    trainer.train(8);
    accelerator.save_state();
    const auto refused = run(second);
    EXPECT_EQ(refused.exit_code, 1);
    EXPECT_TRUE(contains(refused.output, {"start=8"}));
    EXPECT_TRUE(contains(refused.errors,
                         {"another job", fmt::format("accel_tests, process {}", getpid())}));
    accelerator.save_state();
  }
  EXPECT_EQ(listing(temp_dir() / "run"), "checkpoints");
  EXPECT_EQ(listing(temp_dir() / "run/checkpoints"), "checkpoint_0 checkpoint_1");
}

TEST_F(Jobs, LeaveCheckpointsThatTheCommandInspectsAndMerges) {
  ASSERT_TRUE(
      succeeded(run(job({"--use_fsdp", "--fsdp_state_dict_type", "SHARDED_STATE_DICT"}, {"2"}))));
  const auto listed = accel({"inspect", ".", "--tensors"});
  EXPECT_TRUE(succeeded(listed));
  EXPECT_TRUE(
      contains(listed.output, {"checkpoint_0", "checkpoint_1", "sharded layout, saved by 2 rank(s)",
                               "optimizer_0_rank1.safetensors", "conv.weight  float32[3, 2, 2, 2]",
                               "epoch 0, after 8 samples", "verified"}));
  const Zoo expected;
  load_checkpoint_in_model(expected, temp_dir() / "checkpoints/checkpoint_1");
  EXPECT_TRUE(succeeded(
      accel({"merge-weights", "checkpoints/checkpoint_1", "out", "--unsafe_serialization"})));
  EXPECT_TRUE(succeeded(accel({"merge-weights", "checkpoints/checkpoint_1/", "out"})));
  for (const auto name : {WEIGHTS_NAME, SAFE_WEIGHTS_NAME}) {
    const Zoo merged;
    load_checkpoint_in_model(merged, temp_dir() / "out" / name);
    EXPECT_TRUE(std::ranges::equal(merged->parameters(), expected->parameters(), at::equal));
  }
  EXPECT_TRUE(contains(accel({"inspect", "out"}).output, {"weights: 10 tensors"}));

  flip_byte(temp_dir() / "checkpoints/checkpoint_0/pytorch_model_fsdp_0_rank1.safetensors", 50);
  const auto damaged = accel({"inspect", "checkpoints"});
  EXPECT_EQ(damaged.exit_code, 1);
  EXPECT_TRUE(contains(damaged.output, {"DAMAGED", "rank1.safetensors is damaged"}));
  EXPECT_TRUE(
      rejected(accel({"merge-weights", "checkpoints/checkpoint_0", "other"}), {"is damaged"}));
  EXPECT_TRUE(rejected(accel({"merge-weights", "out"}), {"Usage"}));
  EXPECT_TRUE(rejected(accel({"inspect", "absent"}), {"does not exist"}));
  EXPECT_TRUE(rejected(accel({"inspect", ".", "--tensor"}), {"Did you mean --tensors?"}));
  EXPECT_EQ(listing(temp_dir()), "checkpoints out");
}

// These folders are never written again: they are what users of format version 1 have.
TEST_F(Jobs, ResumeFromTheKeptCheckpointsOfEachLayout) {
  const Path fixtures = PROJECT_FOLDER "/tests/checkpoint/fixtures";
  Named last;
  for (const char* name : {"v1_full", "v1_sharded"}) {
    Accelerator accelerator({.scaler = {.enabled = true}});
    Trainer trainer({.seed = 4});
    errors_of([&] { accelerator.load_state(fixtures / name); });
    const Named state = trainer.state();
    EXPECT_EQ(trainer.updates, 3);
    EXPECT_EQ(state.at("step of gain").item<int>(), 3);
    // As Python reads them.
    EXPECT_EQ(state.at("exp_avg of conv.weight")[2][1][0][1].item<double>(), 0.0004920237115584314);
    EXPECT_EQ(state.at("conv.weight")[2][1][0][1].item<double>(), 0.28427568078041077);
    EXPECT_EQ(state.at("rate").item<double>(), 0.009911436253643444);
    EXPECT_EQ(detail::step_count(trainer.cosine), 3U);
    EXPECT_EQ(accelerator.scaler().get_scale(), 8);
    EXPECT_EQ(std::ranges::distance(trainer.loader.begin(), trainer.loader.end()), 9);
    EXPECT_TRUE(last.empty() || identical(state, last));
    last = state;
  }
}

}  // namespace
}  // namespace accel::tests
