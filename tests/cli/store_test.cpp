// Jobs whose ranks meet in a store, with no MPI between them.
#include "support/hosts.hpp"

namespace accel::tests {
namespace {

Words parity_on(const char* device) {
  return {std::filesystem::canonical("/proc/self/exe"), fmt::format("--on={}", device),
          "--gtest_filter=Parity.HoldsForAnMlp/Default:Parity.HoldsForAnMlp/Zero3"};
}

class Torchrun : public CommandTest {
 protected:
  void SetUp() override {
    if (run({"sh", "-c", "command -v torchrun"}).exit_code != 0) GTEST_SKIP() << "needs torchrun";
  }

  testing::RunResult torchrun(Words flags, const Words& program, Variables variables = {}) {
    flags.insert(flags.begin(), {"torchrun", "--no-python", "--nproc-per-node=2"});
    flags.insert(flags.end(), program.begin(), program.end());
    return run(flags, std::move(variables));
  }

  static Words fixed_port() {
    return {"--master-addr=127.0.0.1", fmt::format("--master-port={}", testing::free_port())};
  }
  Words elastic{"--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"};
};

TEST_F(Torchrun, StartsGpuRanksInItsAgentsStoreOrInOneOfRankZeros) {
  ACCEL_REQUIRE_SLOW();  // The tests below use each kind of store once.
  EXPECT_TRUE(succeeded(torchrun(fixed_port(), parity_on("simulated_gpus"))));
  EXPECT_TRUE(succeeded(torchrun(elastic, parity_on("simulated_gpus"),
                                 {{"TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1"}})));
}

TEST_F(Torchrun, RestartsRanksInAStoreThatHoldsTheKeysOfTheFirstAttempt) {
  const Words program{"sh", "-c", R"("$0" 1 && [ $TORCHELASTIC_RESTART_COUNT = 1 ])",
                      CHECKPOINT_PROGRAM};
  elastic.emplace_back("--max-restarts=1");
  EXPECT_TRUE(succeeded(torchrun(elastic, program, {{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}})));
}

using StoreLaunch = CommandTest;

TEST_F(StoreLaunch, TrainsLikeOneProcess) {
  const auto result = accel({"test", "--num_processes", "3", "--transport", "store"});
  EXPECT_TRUE(contains(result.output, {"Passed: 3 ranks over shared windows"}));
  EXPECT_FALSE(contains(result.errors, {"accel"}));
}

TEST_F(StoreLaunch, NamesAFailingRankAndEndsTheOthers) {
  const auto result = accel({"launch", "--num_processes", "3", "--transport", "store", "sh", "-c",
                             "[ $RANK/$LOCAL_RANK/$WORLD_SIZE = 1/1/3 ] && exit 7; sleep 600"});
  EXPECT_EQ(result.exit_code, 7);
  EXPECT_TRUE(contains(result.errors, {"accel: rank 1 on ", "exited with code 7"}));
}

TEST_F(StoreLaunch, SaysWhatIsMissing) {
  const auto rank_with = [&](Variables variables) {
    variables.insert(
        {{"RANK", "0"}, {"WORLD_SIZE", "3"}, {"ACCEL_TRANSPORT", "store"}, {"ACCEL_TIMEOUT", "1"}});
    return run({CHECKPOINT_PROGRAM, "1"}, variables).errors;
  };
  EXPECT_TRUE(contains(rank_with({}), {"MASTER_ADDR and MASTER_PORT"}));
  EXPECT_TRUE(contains(rank_with({{"MASTER_ADDR", "127.0.0.1"},
                                  {"MASTER_PORT", std::to_string(testing::free_port())}}),
                       {"waited 1 s for ranks 1-2 to start"}));
  EXPECT_TRUE(rejected(accel({"launch", "--num_machines", "2", "--main_process_ip", "127.0.0.1",
                              "--main_process_port", "0", "true"}),
                       {"--main_process_port is 0"}));
}

using TwoLaunchers = TwoHostsTest;

TEST_F(TwoLaunchers, MakeOneJobWithoutSsh) {
  const std::string script = R"(on_each "$@"; wait $first && wait $second)";
  EXPECT_TRUE(succeeded(with_two_launchers(script, parity_on("simulated_gpus"))));
  if (detail::runs_slow_tests()) {
    EXPECT_TRUE(succeeded(with_two_launchers(script, parity_on("cpu"))));
  }
}

}  // namespace
}  // namespace accel::tests
