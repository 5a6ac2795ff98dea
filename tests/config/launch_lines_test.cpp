// The lines with which torchrun's, Slurm's and Kubeflow's users start a job.
#include "base/machine.hpp"
#include "support/command.hpp"

namespace accel::tests {
namespace {

class LaunchLines : public CommandTest {
 protected:
  /// A dry run on a machine with 4 GPUs.
  testing::RunResult plan(Words flags, Variables variables = {}) {
    std::filesystem::permissions(write("bin/nvidia-smi", "#!/bin/sh\nprintf 'a\\nb\\nc\\nd\\n'"),
                                 std::filesystem::perms::owner_all);
    variables.emplace("PATH", temp_dir() / "bin");
    variables.emplace("ACCEL_DEVICE", "auto");
    variables.emplace("CUDA_VISIBLE_DEVICES", std::nullopt);
    flags.insert(flags.begin(), {"launch", "--dry_run"});
    flags.emplace_back("./train");
    return accel(std::move(flags), std::move(variables));
  }

  AssertionResult plans(Words flags, Variables variables, Fragments fragments) {
    const auto result = plan(std::move(flags), std::move(variables));
    return result.exit_code == 0 ? contains(result.output, fragments) : succeeded(result);
  }

  static Variables srun(int task, int tasks, Variables more = {}) {
    more.insert({{"SLURM_JOB_ID", "1"},
                 {"SLURM_JOB_NUM_NODES", "2"},
                 {"SLURM_STEP_NUM_NODES", std::to_string(tasks)},
                 {"SLURM_STEP_NUM_TASKS", std::to_string(tasks)},
                 {"SLURM_PROCID", std::to_string(task)}});
    return more;
  }
};

TEST_F(LaunchLines, WithoutACountTakeOneRankForEachVisibleGpu) {
  EXPECT_TRUE(plans({"--use_fsdp"}, {}, {"On 4 rank(s)"}));
  EXPECT_TRUE(plans({"--use_deepspeed"}, {{"CUDA_VISIBLE_DEVICES", "3,1,7,0"}}, {"On 2 rank(s)"}));
  EXPECT_TRUE(plans({"--use_fsdp", "--gpu_ids", "0,1,2"}, {}, {"On 3 rank(s)"}));
  EXPECT_TRUE(plans({"--use_fsdp", "--nnodes", "2", "--master_addr", "a"}, {}, {"On 8 rank(s)"}));
  EXPECT_TRUE(plans({"--nproc_per_node", "gpu"}, {}, {"On 4 rank(s)"}));
  const std::string cores = fmt::format("On {} rank(s)", detail::usable_cores());
  EXPECT_TRUE(plans({"--nproc_per_node", "cpu"}, {}, {cores}));
  const Variables hidden{{"CUDA_VISIBLE_DEVICES", ""}};
  EXPECT_TRUE(plans({"--nproc_per_node", "auto"}, hidden, {cores}));
  EXPECT_TRUE(rejected(plan({"--nproc_per_node", "gpu"}, hidden), {"none is visible"}));
  EXPECT_TRUE(rejected(plan({"--use_fsdp"}, hidden), {"--num_processes N"}));
  EXPECT_TRUE(rejected(plan({"--use_fsdp", "--cpu"}), {"--num_processes N"}));
}

TEST_F(LaunchLines, UnderKubeflowRankIsTheMachinesNumber) {
  const Variables pod{
      {"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "first"}, {"MASTER_PORT", "23456"}};
  write("shared.yaml", "num_machines: 2\nnum_processes: 6\nmachine_rank: 0");
  EXPECT_TRUE(plans({"--config_file", "shared.yaml"}, pod, {"ACCEL_RANK=3 ", "23456"}));
  EXPECT_TRUE(
      plans({"--config_file", "shared.yaml", "--machine_rank", "1"}, pod, {"ACCEL_RANK=3 "}));
  EXPECT_TRUE(rejected(plan({"--num_processes", "2"}, pod), {"RANK", "--num_machines"}));
  Variables under_torchrun = pod;
  under_torchrun["TORCHELASTIC_RUN_ID"] = "none";
  EXPECT_TRUE(rejected(plan({"--config_file", "shared.yaml"}, under_torchrun), {"run 2 times"}));
}

TEST_F(LaunchLines, TorchrunsVariablesStandForItsFlags) {
  const Variables pod{{"PET_NNODES", "3:3"},
                      {"PET_NPROC_PER_NODE", "2"},
                      {"PET_NODE_RANK", "2"},
                      {"PET_MASTER_ADDR", "first"},
                      {"PET_MASTER_PORT", "1234"}};
  EXPECT_TRUE(plans({}, pod, {"On 6 rank(s) of 3", "ACCEL_RANK=4 ", "ADDR=first", "PORT=1234"}));
  EXPECT_TRUE(plans({"--nproc_per_node", "1"}, pod, {"On 3 rank(s)", "ACCEL_RANK=2 "}));
  write("shared.yaml", "machine_rank: 0");
  EXPECT_TRUE(plans({"--config_file", "shared.yaml"}, pod, {"ACCEL_RANK=4 "}));
  EXPECT_TRUE(rejected(plan({}, {{"PET_NNODES", "1:4"}}), {"PET_NNODES is '1:4'"}));
}

TEST_F(LaunchLines, AnEndpointGivesTheAddressAndThePort) {
  const auto at = [&](const char* endpoint, const char* backend, Fragments fragments) {
    return plans(
        {"--nnodes=2", "--node_rank=1", "--rdzv_endpoint", endpoint, "--rdzv_backend", backend}, {},
        fragments);
  };
  EXPECT_TRUE(at("first:77", "static", {"ADDR=first ", "PORT=77 ", "ACCEL_RANK=1 "}));
  EXPECT_TRUE(at("first", "c10d", {"ADDR=first ", "PORT=29400 "}));
  EXPECT_TRUE(at("[::1]:77", "c10d", {"ADDR=::1 ", "PORT=77 "}));
  EXPECT_TRUE(rejected(plan({"--rdzv_endpoint", "first:x"}), {"--rdzv_endpoint is 'x'"}));
  EXPECT_TRUE(rejected(plan({"--rdzv_endpoint", "tcp://a:1"}), {"HOST:PORT"}));
}

TEST_F(LaunchLines, LaunchersThatRunTheSameLineNumberThemselves) {
  const std::string endpoint = fmt::format("127.0.0.1:{}", testing::free_port());
  const auto result = run({"sh", "-c", R"(
      for machine in 1 2 3; do
        "$0" launch --nnodes 3 --nproc_per_node 2 --rdzv_backend c10d --rdzv_endpoint "$1" \
          --timeout 60 sh -c 'touch rank$RANK' &
      done; wait; echo rank*)",
                           command_path(), endpoint});
  EXPECT_EQ(result.output, "rank0 rank1 rank2 rank3 rank4 rank5\n") << result.errors;
  EXPECT_TRUE(rejected(accel({"launch", "--nnodes=2", "--rdzv_backend=c10d", "--rdzv_endpoint",
                              endpoint, "--timeout=0.1", "true"}),
                       {"did not all meet", "1 came"}));
}

TEST_F(LaunchLines, ALauncherOfAnotherJobIsTurnedAway) {
  const auto result = run({"sh", "-c", R"(
      for job in one other; do
        "$0" launch --nnodes 2 --rdzv_backend c10d --rdzv_endpoint "$1" --rdzv_id $job \
          --timeout 60 touch ran 2>>errors &
        both="$both $!"
      done
      until [ -s errors ]; do sleep 0.05; done
      kill $both; wait; cat errors)",
                           command_path(), fmt::format("127.0.0.1:{}", testing::free_port())});
  EXPECT_TRUE(contains(result.output, {"turned this launcher away", "--rdzv_id"}));
  EXPECT_FALSE(exists(temp_dir() / "ran"));
}

TEST_F(LaunchLines, UnderSrunTheTasksNumberCountsWhateverElseIsExported) {
  const Words flags{"--num_processes=4", "--transport=store", "--main_process_ip=first"};
  for (const Variables& exported :
       {Variables{{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}}, Variables{{"PMIX_RANK", "1"}},
        Variables{{"RANK", "0"}, {"LOCAL_RANK", "0"}, {"WORLD_SIZE", "4"}}}) {
    EXPECT_TRUE(plans(flags, srun(1, 2, exported), {"ACCEL_RANK=2 "}));
    if (ACCEL_HAS_MPI == 0) continue;
    EXPECT_TRUE(contains(plan({"--num_processes=4"}, srun(1, 2, exported)).errors,
                         {"task 0 starts the ranks"}));
  }
  EXPECT_TRUE(
      rejected(plan(flags, srun(0, 1, {{"PMI_RANK", "0"}, {"PMI_SIZE", "4"}})), {"run 4 times"}));
}

TEST_F(LaunchLines, EachMachineMayHaveAnSrunOfItsOwn) {
  const Variables step = srun(0, 1, {{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}});
  Words flags{"--num_machines=2", "--num_processes=4", "--machine_rank=1"};
  EXPECT_TRUE(rejected(plan(flags, step), {"--main_process_ip"}));
  flags.emplace_back("--main_process_ip=first");
  EXPECT_TRUE(plans(flags, step, {"ACCEL_RANK=2 ", "run-ranks"}));
}

TEST_F(LaunchLines, AHostfileMayHaveTensOfThousandsOfLines) {
  if (ACCEL_HAS_MPI == 0) GTEST_SKIP() << "needs MPI";
  std::string hosts;
  for (int line = 0; line < 60000; ++line) hosts += fmt::format("h{}\n", line % 50000);
  write("hosts", hosts);
  EXPECT_TRUE(plans({"--mpirun_hostfile", "hosts"}, {}, {"On 60000 rank(s) of 50000 machine(s)"}));
}

}  // namespace
}  // namespace accel::tests
