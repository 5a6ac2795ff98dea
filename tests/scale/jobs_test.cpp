// Jobs that end, or that span two hosts. The suite `InJob` holds what their ranks run.
#include <thread>

#include "api/runtime.hpp"
#include "comm/gpu/device_communicator.hpp"
#include "comm/parts.hpp"
#include "comm/store/store_transport.hpp"
#include "scale/counting_store.hpp"
#include "support/gpu/late_backend.hpp"
#include "support/gpu/simulated_gpu.hpp"
#include "support/hosts.hpp"

namespace accel::tests {
namespace {

Words in_job(const std::string& test) {
  return {std::filesystem::canonical("/proc/self/exe"), "--on=simulated_gpus",
          "--gtest_also_run_disabled_tests", "--gtest_filter=DISABLED_InJob." + test};
}

class GpuJob : public CommandTest {
 protected:
  /// Returns what the job, which must fail, wrote to standard error.
  std::string errors_in(const std::string& test) {
    Words words{"launch", "--num_processes", "2", "--timeout", "3"};
    std::ranges::copy(in_job(test), std::back_inserter(words));
    const auto result = accel(words);
    EXPECT_EQ(result.exit_code, 1);
    return result.errors;
  }
};

TEST(DISABLED_InJob, NcclNeverConnects) {
  on_launch = [](const LaunchedCall&) { std::this_thread::sleep_for(std::chrono::minutes(10)); };
  const Accelerator accelerator;
}

// tools/gpu_machine.sh runs this one and the next on real NCCL.
TEST(DISABLED_InJob, OneRankStaysAwayFromNccl) {
  const Accelerator accelerator;
  detail::Communicator& world = *detail::live_runtime()->job.world;
  EXPECT_NO_THROW(accelerator.is_last_process() ? world.split_for_host(0) : world.split(0));
  std::this_thread::sleep_for(std::chrono::minutes(10));
}

// Under torchrun, the second attempt must outlast the time after which NCCL's monitor would end it.
TEST(DISABLED_InJob, FailsInNcclOnlyInTheFirstAttempt) {
  const Accelerator accelerator;
  const auto one = at::ones({1}, at::device(device()));
  if (std::getenv("TORCHELASTIC_RESTART_COUNT") == std::string_view("0")) {
    if (accelerator.is_main_process())
      detail::live_runtime()->job.world->all_reduce(one, detail::ReduceOp::Sum);
    std::this_thread::sleep_for(std::chrono::minutes(10));
  }
  const int patience = std::stoi(std::getenv("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"));
  std::this_thread::sleep_for(std::chrono::seconds(2 * patience));
  EXPECT_EQ(accelerator.reduce(one, Reduction::Sum).item<int>(), accelerator.num_processes());
}

TEST_F(GpuJob, EndsAtItsDeadlineIfNcclNeverConnects) {
  EXPECT_TRUE(contains(errors_in("NcclNeverConnects"), {"waited 3 s", "NCCL_SOCKET_IFNAME"}));
}

TEST(DISABLED_InJob, HasNoMemoryForAMessage) {
  const Accelerator accelerator;
  const auto own = at::ones({8}, at::device(device()));
  const detail::PartedTensor tensor{.elements = 16, .part = own, .whole = {}};
  if (accelerator.is_last_process()) refuses_allocation = [](size_t) { return true; };
  EXPECT_NO_THROW(gather_parts(*detail::live_runtime()->job.world, {&tensor, 1}, device()));
}

TEST_F(GpuJob, EndsRatherThanSkipACollective) {
  EXPECT_TRUE(contains(errors_in("HasNoMemoryForAMessage"), {"rank 1", "the job cannot go on"}));
}

TEST(DISABLED_InJob, SendsTensorsInHostMemory) {
  const Accelerator accelerator;
  const int rank = accelerator.process_index();
  const int ranks = accelerator.num_processes();
  const auto shared = detail::open_store(
      {.host = std::getenv("MASTER_ADDR"), .port = std::stoi(std::getenv("MASTER_PORT"))}, "test",
      detail::Seconds(60));
  const auto store = c10::make_intrusive<CountingStore>(shared);
  const auto group = make_backend_communicator(
      detail::make_store_transport(store, detail::live_runtime()->job.world->membership()),
      device(), simulated_gpus(), detail::store_under(shared, "gpus"));

  constexpr int64_t count = 600'004;  // More than one piece.
  const auto values_of = [](int owner) { return at::arange(count, at::kDouble) * (owner + 1); };
  const auto all = at::empty({ranks, count}, at::kDouble);
  group->all_gather(all, values_of(rank));
  for (int other = 0; other < ranks; ++other) EXPECT_TRUE(close(all[other], values_of(other), 0));
  auto own = values_of(rank);
  group->all_reduce(own, detail::ReduceOp::Mean);
  EXPECT_TRUE(close(own, all.mean(0), 0));
  group->all_to_all(own, values_of(rank));
  EXPECT_TRUE(close(own, all.view({ranks, ranks, -1}).select(1, rank).flatten(), 0));
  group->broadcast(own = values_of(rank), 2);
  EXPECT_TRUE(close(own, values_of(2), 0));
  const std::string batch(5'000'000, 'x');
  if (rank == 0) group->send_bytes(batch, 3);
  if (rank == 3) {
    EXPECT_TRUE(group->receive_bytes(0) == batch);
  }
  group->barrier();
  EXPECT_LT(store->bytes, 1000);
}

using ManyHosts = TwoHostsTest;

TEST_F(ManyHosts, SendLargeTensorsInHostMemoryThroughTheGpusAndNotTheStore) {
  const auto result = with_two_launchers(R"(on_each "$@"; wait $first && wait $second)",
                                         in_job("SendsTensorsInHostMemory"));
  EXPECT_TRUE(succeeded(result));
  EXPECT_TRUE(contains(result.output, {"OK ] DISABLED_InJob.SendsTensorsInHostMemory"}));
}

// The link stays down until both sides have given up, and while they try to start again.
class CutOffHost : public TwoHostsTest {
 protected:
  void expect_same_weights(const std::string& start, const std::string& flags) {
    const auto result = with_two_launchers(fmt::format(R"(
          start() {{ {0} ; }}
          start --quiet {1} --project_dir calm "$1" 12 saves >calm.log
          wait $first && wait $second || exit 1
          start --quiet {1} --project_dir cut --max_restarts 1 "$1" 12 saves_and_pauses >cut.log 2>errors.log
          until [ -e paused ]; do sleep 0.01; done
          ip link set first down
          rm paused
          until grep -q 'restart 1 of' errors.log; do sleep 0.1; done
          sleep 2
          ip link set first up
          wait $first && wait $second; code=$?
          cat errors.log >&2; exit $code)",
                                                       start, flags),
                                           {FAILING_PROGRAM});
    ASSERT_TRUE(succeeded(result));
    const std::string calm = read_file(temp_dir() / "calm.log");
    EXPECT_TRUE(contains(read_file(temp_dir() / "cut.log"),
                         {"update=7\n", "start=6\n", calm.substr(calm.find("digest="))}));
  }
};

TEST_F(CutOffHost, RejoinsAJobWithALauncherOnEachHost) {
  expect_same_weights(R"(on_each "$@")", "--sharding_strategy FULL_SHARD");
}

TEST_F(CutOffHost, RejoinsAJobUnderMpi) {
  if (!is_mpi_available()) GTEST_SKIP() << "needs MPI";
  expect_same_weights(R"("$0" launch --mpirun_hostfile hosts "$@" & first=$!; true & second=$!)",
                      "--timeout 5 --sharding_strategy HYBRID_SHARD");
}

}  // namespace
}  // namespace accel::tests
