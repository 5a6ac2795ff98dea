// Jobs on several machines.
#include "support/hosts.hpp"

namespace accel::tests {
namespace {

class Machines : public CommandTest {
 protected:
  testing::RunResult plan(Words flags, Variables variables = {}) {
    flags.insert(flags.begin(), {"launch", "--dry_run"});
    flags.emplace_back("./train");
    return accel(std::move(flags), std::move(variables));
  }

  static Variables slurm_task(int task, int tasks) {
    return {{"SLURM_JOB_ID", "1"},
            {"SLURM_STEP_NUM_NODES", "2"},
            {"SLURM_STEP_NUM_TASKS", std::to_string(tasks)},
            {"SLURM_PROCID", std::to_string(task)}};
  }
};

TEST_F(Machines, GetTheirSlotsOrElseEvenShares) {
  write("hosts", "# three\r\na slots=3 max_slots=4\r\n\r\nb:1 # small\r\nc\r\nc\r\n");
  const auto hosts_for = [&](Words flags) {
    flags.insert(flags.end(), {"--mpirun_hostfile", "hosts"});
    return plan(flags).output;
  };
  EXPECT_TRUE(contains(hosts_for({}), {"-n 6 --host a:3,b:1,c:2 "}));
  EXPECT_TRUE(contains(hosts_for({"--num_processes", "4"}), {"--host a:2,b:1,c:1 "}));
  EXPECT_TRUE(contains(hosts_for({"--num_processes", "2"}), {"--host a:1,b:1 "}));
  EXPECT_TRUE(contains(hosts_for({"--nnodes", "2", "--nproc_per_node", "2"}), {"--host a:2,b:2 "}));
}

TEST_F(Machines, ThatCannotBeReachedAsOneJobAreRefused) {
  EXPECT_TRUE(rejected(plan({"--num_machines", "2"}), {"--mpirun_hostfile", "Slurm"}));
  write("hosts", "a\nb");
  const auto with_hosts = [&](const char* flag, const char* value) {
    return plan({"--mpirun_hostfile", "hosts", flag, value});
  };
  EXPECT_TRUE(rejected(with_hosts("--num_machines", "3"), {"the hostfile has 2"}));
  EXPECT_TRUE(rejected(with_hosts("--machine_rank", "1"), {"only on machine 0"}));
  EXPECT_TRUE(rejected(with_hosts("--dp_replicate_size", "4"), {"4 replicas", "2 rank"}));
  for (const std::string line : {"-oProxyCommand", "a;b", "a slots=0", "a slots", "a b"}) {
    write("hosts", "good\n" + line);
    EXPECT_TRUE(rejected(plan({"--mpirun_hostfile", "hosts"}), {"hosts:2", line}));
  }
  EXPECT_TRUE(rejected(plan({}, {{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}}), {"run 2 times"}));
}

TEST_F(Machines, UnderSrunOnlyTheFirstLauncherStartsTheJob) {
  EXPECT_TRUE(
      contains(plan({"--num_processes", "8", "--machine_rank", "0"}, slurm_task(0, 2)).output,
               {"SLURM_OVERLAP=1", "-n 8 --map-by ppr:4:node"}));
  const auto second = accel(
      {"launch", "--num_processes", "8", "--machine_rank", "1", "touch", "ran"}, slurm_task(1, 2));
  EXPECT_TRUE(succeeded(second));
  EXPECT_TRUE(contains(second.errors, {"task 0 starts the ranks"}));
  EXPECT_FALSE(exists(temp_dir() / "ran"));
  EXPECT_TRUE(rejected(plan({}, slurm_task(0, 8)), {"--ntasks-per-node=1"}));
}

class TwoHosts : public TwoHostsTest {
 protected:
  testing::RunResult on_two_hosts(const std::string& action, const Words& rest) {
    Words words{command_path(), action, "--mpirun_hostfile", "hosts"};
    words.insert(words.end(), rest.begin(), rest.end());
    return on_first_host(
        words, {{"GREETING", "a 'b' $c"}, {"ACCEL_FORWARD_ENV", "GREETING"}, {"HF_TOKEN", "hush"}});
  }
};

TEST_F(TwoHosts, TrainLikeOneProcessThroughTheHierarchicalPath) {
  const auto result = on_two_hosts("test", {"--gradient_accumulation_steps", "2"});
  EXPECT_TRUE(succeeded(result));
  EXPECT_TRUE(contains(result.output,
                       {"Passed: 4 ranks over shared windows within hosts, MPI between them"}));
}

TEST_F(TwoHosts, MatchOneProcessUnderEveryStrategy) {
  const std::string tests = detail::runs_slow_tests()
                                ? "Parity.HoldsForAnMlp/*:Parity.HoldsWhenRanksTakeOther*"
                                : "Parity.HoldsForAnMlp/Overlapped:Parity.HoldsForAnMlp/Hybrid*";
  const auto parity = on_two_hosts(
      "launch", {std::filesystem::canonical("/proc/self/exe"), "--gtest_filter=" + tests});
  EXPECT_TRUE(succeeded(parity));
  EXPECT_TRUE(contains(parity.output, {"HoldsForAnMlp/Overlapped", "HoldsForAnMlp/Hybrid"}));
}

TEST_F(TwoHosts, ResumeExactlyFromDisksOfTheirOwn) {
  const auto train = [&](const std::string& project, const std::string& updates) {
    const auto result =
        on_two_hosts("launch", {"--sharding_strategy", "FULL_SHARD", "--save_on_each_node", "true",
                                "--async_save", "true", "--project_dir", project, "sh", "-c",
                                R"sh(mkdir -p "$(hostname)"; cd "$(hostname)"; exec "$@")sh", "sh",
                                CHECKPOINT_PROGRAM, updates});
    EXPECT_TRUE(succeeded(result));
    return result.output;
  };
  const std::string whole = train("whole", "2");
  train("stopped", "1");
  EXPECT_TRUE(contains(train("stopped", "2"), {"start=1", whole.substr(whole.find("digest="))}));
  EXPECT_TRUE(
      succeeded(accel({"merge-weights", "second/stopped/checkpoints/checkpoint_1", "out"})));
}

TEST_F(TwoHosts, GetTheNamedVariablesAndTheFolderAndReportAFailure) {
  const auto result = on_two_hosts("launch", {"sh", "-c", R"(
      [ $RANK = 3 ] || sleep 600
      echo "$LOCAL_RANK $GREETING$HF_TOKEN" > seen; exit 5)"});
  EXPECT_EQ(result.exit_code, 5);
  EXPECT_TRUE(contains(result.errors, {"rank 3 on second exited with code 5"}));
  EXPECT_EQ(read_file(temp_dir() / "seen"), "1 a 'b' $c\n");
}

}  // namespace
}  // namespace accel::tests
