// Stopping a program that owns MPI, and trains on only some of its ranks.
#include <accel/mpi.hpp>

#include <csignal>
#include <fstream>
#include <thread>

#include "support/command.hpp"
#include "support/trainer.hpp"

namespace accel::tests {
namespace {

volatile std::sig_atomic_t host_was_told = 0;

void tell_host(int /*signal*/) { host_was_told = 1; }

// Returns when should_stop() has led to a save. Each update needs a message from rank 1.
void train_until_stopped(MPI_Comm trainers) {
  Accelerator accelerator(borrow(trainers), {.project_dir = "."});
  Trainer trainer;
  for (bool stops = false; !stops;) {
    trainer.train(trainer.updates + 1);
    stops = accelerator.should_stop();
    if (trainer.updates == 1) std::signal(SIGTERM, tell_host);
    if (trainer.updates == 2) std::ofstream("training") << "yes";
    int token = 0;
    MPI_Sendrecv_replace(&token, 1, MPI_INT, 1, 0, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    std::this_thread::sleep_for(std::chrono::milliseconds(stops ? 500 : 10));
  }
  accelerator.save_state();
}

[[noreturn]] void simulate_for_ever() {
  for (int token = 0;;) {
    MPI_Recv(&token, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Send(&token, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
  }
}

// Run by the test below. Rank 0 trains, rank 1 has no handler, and rank 2 has one.
TEST(HostSubject, SimulatesForEver) {
  if (std::getenv("IS_SUBJECT") == nullptr) GTEST_SKIP() << "only runs as another test's subject";
  const int rank = detail::launched_rank();
  if (rank == 2) std::signal(SIGTERM, tell_host);
  MPI_Init(nullptr, nullptr);
  if (rank == 0) train_until_stopped(MPI_COMM_SELF);
  if (rank == 1) simulate_for_ever();
  ASSERT_TRUE(detail::poll_until([] { return host_was_told != 0; }, detail::Seconds(100)));
  std::ofstream(fmt::format("told{}", rank)) << "yes";
  MPI_Finalize();
}

using Preemption = CommandTest;

TEST_F(Preemption, OnABorrowedCommunicatorSavesAndThenEndsTheOtherRanks) {
  const auto result = run({"bash", "-c", R"(
      "$0" launch --num_processes 3 --shutdown_timeout 100 "$1" --gtest_filter=HostSubject.* &
      until [ -s training ] || ! kill -0 $!; do sleep 0.05; done
      sleep 0.5; kill $!; wait $!)",
                           command_path(), std::filesystem::canonical("/proc/self/exe")},
                          {{"IS_SUBJECT", "1"}});
  EXPECT_EQ(result.exit_code, 128 + SIGTERM);
  EXPECT_FALSE(contains(result.errors, {"are being killed"}));
  EXPECT_TRUE(succeeded(accel({"inspect", "checkpoints/checkpoint_0"}))) << result.errors;
  EXPECT_EQ(read_file(temp_dir() / "told0") + read_file(temp_dir() / "told2"), "yesyes");
}

}  // namespace
}  // namespace accel::tests
