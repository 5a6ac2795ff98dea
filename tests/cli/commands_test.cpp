// The commands other than launch.
#include "support/command.hpp"

namespace accel::tests {
namespace {

class Commands : public CommandTest {
 protected:
  static constexpr const char* default_file = ".cache/huggingface/accelerate/default_config.yaml";
};

TEST_F(Commands, HaveHelpAndSuggestSpellings) {
  for (const char* name : {"launch", "config", "env", "test"}) {
    const auto result = accel({name, "-h"});
    EXPECT_TRUE(succeeded(result));
    EXPECT_TRUE(contains(result.output, {"Usage:", std::string("accel ") + name}));
  }
  EXPECT_EQ(accel({"--version"}).output, "accel " + version() + '\n');
  EXPECT_TRUE(rejected(accel({"lunch"}), {"Did you mean launch?"}));
  EXPECT_TRUE(rejected(accel({"launch", "--num_procs", "2", "true"}), {"mean --num_processes?"}));
  EXPECT_TRUE(rejected(accel({"launch", "--config_file", "", "true"}), {"needs a value"}));
  EXPECT_TRUE(rejected(accel({"launch", "--cpu"}), {"name the program"}));
}

TEST_F(Commands, ConfigAsksAgainAfterABadAnswerAndWritesWhatWasSaid) {
  write("my: \"hosts\"", "a slots=2\nb slots=2\n");
  ASSERT_TRUE(succeeded(accel({"config"}, {}, "two\n2\nmissing\nmy: \"hosts\"\n1\n4\nY\n")));
  EXPECT_TRUE(shows(accel({"config", "show"}), {{"distributed_type", "MULTI_CPU"},
                                                {"num_machines", "2"},
                                                {"num_processes", "4"},
                                                {"enable_cpu_affinity", "true"}}));
  EXPECT_TRUE(contains(accel({"launch", "--dry_run", "x"}).output, {"--host a:2,b:2"}));
}

TEST_F(Commands, ConfigReplacesAFileOnlyWhenToldToAndFullyAnswered) {
  const std::string path = write(default_file, "seed: 1\n");
  EXPECT_TRUE(contains(accel({"config", "default"}).output, {"Kept"}));
  EXPECT_TRUE(succeeded(accel({"config"}, {}, "\n")));
  EXPECT_TRUE(rejected(accel({"config"}, {}, "yes\n1\n"), {"nothing was written"}));
  EXPECT_EQ(read_file(path), "seed: 1\n");
  EXPECT_TRUE(succeeded(accel({"config"}, {}, "yes\n1\n3\n\n")));
  EXPECT_TRUE(shows(accel({"config", "show"}), {{"num_processes", "3"}, {"seed", "null"}}));
  EXPECT_TRUE(rejected(accel({"config", "default", "--num_processes", "2"}), {"does not apply"}));
}

TEST_F(Commands, EnvReportsTheSetUpEvenWithABrokenConfig) {
  write(default_file, "sed: 1\n");
  const auto result = accel({"env"}, {{"OMP_NUM_THREADS", "3"}});
  EXPECT_TRUE(succeeded(result));
  EXPECT_TRUE(contains(result.output, {version(), TORCH_VERSION, "shared windows",
                                       "OMP_NUM_THREADS=3", "sed is not a known key"}));
}

TEST_F(Commands, TestTrainsOnSeveralRanksWithTheGivenSettings) {
  ASSERT_TRUE(succeeded(accel({"config", "default"})));
  EXPECT_TRUE(contains(accel({"test"}).output, {"Passed: 2 ranks over shared windows"}));
  write("ds.json", R"({"gradient_accumulation_steps": 2, "optimizer": {"type": "Lamb"}})");
  const auto result = accel({"test", "--num_processes", "3", "--transport", "mpi",
                             "--use_deepspeed", "--deepspeed_config_file", "ds.json"});
  EXPECT_TRUE(succeeded(result));
  EXPECT_TRUE(contains(result.output, {"Passed: 3 ranks over MPI"}));
}

}  // namespace
}  // namespace accel::tests
