#include <set>

#include "comm/mpi/connection.hpp"
#include "state/devices.hpp"
#include "state/discovery.hpp"
#include "support/checks.hpp"

namespace accel::tests {
namespace {

std::string found(const detail::Environment& environment) {
  const auto launch = detail::discover_launch(environment);
  return fmt::format("{} {}/{}", launch.launcher, launch.rank, launch.ranks);
}

TEST(Discovery, KnowsEachLaunchersVariables) {
  EXPECT_EQ(found({}), "no launcher 0/1");
  EXPECT_EQ(found({{"OMPI_COMM_WORLD_RANK", "1"}, {"OMPI_COMM_WORLD_SIZE", "4"}}), "Open MPI 1/4");
  EXPECT_EQ(found({{"MV2_COMM_WORLD_RANK", "2"}, {"MV2_COMM_WORLD_SIZE", "3"}}), "MVAPICH 2/3");
  EXPECT_EQ(found({{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}}), "MPICH or Intel MPI 0/2");
  EXPECT_EQ(found({{"RANK", "5"}, {"WORLD_SIZE", "8"}}), "torchrun 5/8");
  EXPECT_EQ(found({{"SLURM_PROCID", "3"}, {"SLURM_STEP_NUM_TASKS", "6"}}), "Slurm 3/6");
}

TEST(Discovery, DoesNotTakeABatchScriptOrAnOuterLauncherForTheJob) {
  EXPECT_EQ(found({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "6"}}), "no launcher 0/1");
  EXPECT_EQ(found({{"RANK", "-1"}, {"WORLD_SIZE", "1"}}), "no launcher 0/1");
  EXPECT_EQ(found({{"SLURM_PROCID", "0"},
                   {"SLURM_STEP_NUM_TASKS", "2"},
                   {"OMPI_COMM_WORLD_RANK", "3"},
                   {"OMPI_COMM_WORLD_SIZE", "8"}}),
            "Open MPI 3/8");
}

TEST(Discovery, TakesTheLauncherInsideAnSrunWithPmi2) {
  for (const char* tasks : {"1", "2"}) {
    const detail::Environment srun{
        {"PMI_RANK", "0"}, {"PMI_SIZE", tasks}, {"RANK", "5"}, {"WORLD_SIZE", "8"}};
    auto torchrun = srun;
    torchrun["TORCHELASTIC_RUN_ID"] = "none";
    EXPECT_EQ(found(torchrun), "torchrun 5/8");
    auto own = srun;
    own.insert({{"ACCEL_RANK", "5"}, {"ACCEL_RANKS", "8"}});
    EXPECT_EQ(found(own), "accel launch 5/8");
  }
}

TEST(Discovery, PrefersSeveralRanksToOneWhereItCannotTellTheOrder) {
  EXPECT_EQ(found({{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}, {"RANK", "1"}, {"WORLD_SIZE", "2"}}),
            "torchrun 1/2");
  EXPECT_EQ(found({{"RANK", "0"},
                   {"WORLD_SIZE", "1"},
                   {"SLURM_PROCID", "0"},
                   {"SLURM_STEP_NUM_TASKS", "4"}}),
            "Slurm 0/4");
}

TEST(Discovery, LeavesTheSizeToMpiWhereOnlyARankIsGiven) {
  for (const char* name : {"PMIX_RANK", "PMI_ID", "PMI_RANK"}) {
    const auto launch = detail::discover_launch({{name, "0"}});
    EXPECT_TRUE(launch.serves_mpi && !launch.knows_ranks && launch.ranks > 1) << name;
  }
  EXPECT_EQ(
      found({{"PMIX_RANK", "0"}, {"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "1"}}),
      "Open MPI 0/1");
}

TEST(Discovery, NamesAVariableThatMakesNoSense) {
  EXPECT_TRUE(refuses([] { found({{"RANK", "x"}, {"WORLD_SIZE", "2"}}); }, {"RANK is 'x'"}));
  EXPECT_TRUE(
      refuses([] { found({{"RANK", "2"}, {"WORLD_SIZE", "2"}}); }, {"RANK=2 is not below"}));
}

TEST(Mesh, GivesEachOf1024RanksItsOwnPlace) {
  std::set<std::array<int, 5>> places;
  for (int rank = 0; rank < 1024; ++rank) {
    const Mesh mesh = detail::make_mesh({4, 2, 8, 8, 2}, rank, 1024);
    places.insert({mesh.coordinate(Axis::Pipeline), mesh.coordinate(Axis::Replicate),
                   mesh.coordinate(Axis::Shard), mesh.coordinate(Axis::Tensor),
                   mesh.coordinate(Axis::Context)});
    ASSERT_EQ(mesh.coordinate(Axis::Tensor), rank % 8);
    ASSERT_EQ(mesh.data_rank(), rank / 16 % 16);
    ASSERT_EQ(mesh.data_size(), 16);
  }
  EXPECT_EQ(places.size(), 1024U);
}

TEST(Mesh, PrintsEveryFactorWhenItDoesNotFit) {
  EXPECT_TRUE(refuses([] { detail::make_mesh({1, 2, 3, 1, 1}, 0, 4); },
                      {"pipeline 1 x replicate 2 x shard 3 x context 1 x tensor 1", "4 ranks"}));
}

TEST(Devices, FollowTheLocalRankAndTheList) {
  EXPECT_EQ(detail::choose_gpu({}, 8, 3), 3);
  EXPECT_EQ(detail::choose_gpu({}, 1, 3), 0);
  EXPECT_EQ(detail::choose_gpu({.gpu_ids = {6, 2}}, 8, 1), 2);
  EXPECT_EQ(detail::choose_gpu({.gpu_ids = {6, 2}}, 8, 2), 6);
  EXPECT_TRUE(refuses([] { detail::choose_gpu({.gpu_ids = {0, 4}}, 4, 0); }, {"GPU 4", "only 4"}));
}

TEST(Devices, AreCpusOnlyIfTheJobDoesNotAskForGpus) {
  EXPECT_FALSE(detail::runs_on_gpus({}, nullptr));
  EXPECT_TRUE(refuses([] { detail::runs_on_gpus({.kind = detail::DeviceKind::Cuda}, nullptr); },
                      {"without CUDA", "--cpu"}));
}

TEST(Job, OfOneProcessDoesNotStartMpi) {
  const Accelerator accelerator;
  EXPECT_EQ(accelerator.num_processes(), 1);
  EXPECT_FALSE(detail::mpi_is_running());
}

TEST(Capabilities, IncludeHalfPrecisionOnTheCpu) {
  EXPECT_TRUE(is_bf16_available());
  EXPECT_TRUE(is_fp16_available());
}

}  // namespace
}  // namespace accel::tests
