// The small collectives of a real job, counted from outside accel.
#include <mpi.h>

#include "scale/blocks.hpp"
#include "support/training.hpp"

namespace {

std::atomic<int64_t> small_collectives = 0;

}  // namespace

// MPI's profiling interface lets a program stand between a library and MPI.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int MPI_Iallgather(const void* in, int items, MPI_Datatype type, void* out, int out_items,
                   MPI_Datatype out_type, MPI_Comm comm, MPI_Request* request) {
  ++small_collectives;
  return PMPI_Iallgather(in, items, type, out, out_items, out_type, comm, request);
}

int MPI_Iallreduce(const void* in, void* out, int items, MPI_Datatype type, MPI_Op op,
                   MPI_Comm comm, MPI_Request* request) {
  ++small_collectives;
  return PMPI_Iallreduce(in, out, items, type, op, comm, request);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace accel::tests {
namespace {

using enum ShardingStrategy;

class Agreements : public RankTest {
 protected:
  void SetUp() override { ACCEL_REQUIRE_RANKS(2); }

  /// Trains from a loader, on a loss whose count of targets differs between ranks, with a buffer
  /// and a scheduler. Calls `in_step` between backward and the update. Returns the sixth step's
  /// count.
  int64_t train(int64_t layers, const std::function<void(int step)>& in_step = [](int) {}) {
    const auto net = make_llama({.vocabulary = 512, .width = 128, .hidden = 256, .layers = layers});
    net.ptr()->register_buffer("frequencies", at::arange(8.0));
    torch::optim::AdamW adamw(net->parameters());
    torch::optim::StepLR decay(adamw, 1);
    const auto [model, optimizer, scheduler] = accelerator->prepare(net, adamw, decay);
    const int64_t rows = int64_t{2} * 8 * ranks;
    const auto targets = at::arange(rows).masked_fill(at::arange(rows) % 3 == 0, -100);
    auto loader =
        accelerator->prepare(DataLoader(Batch(at::ones({rows, 512}), targets), {.batch_size = 2}));
    Numbers counts;
    for (const auto& [inputs, labels] : loader) {
      counts.push_back(small_collectives);
      accelerator->backward(torch::nn::functional::cross_entropy(model(inputs), labels));
      in_step(static_cast<int>(counts.size()));
      optimizer.step();
      scheduler.step();
      optimizer.zero_grad();
    }
    return counts.at(6) - counts.at(5);
  }
};

TEST_F(Agreements, AreAtMostFourInAShardedStepOfAnyDepth) {
  for (const auto strategy : {SHARD_OPTIMIZER, SHARD_GRAD_OP, FULL_SHARD}) {
    for (const bool overlap : {false, true}) {
      restart({.overlap_communication = overlap,
               .transport = Transport::Mpi,
               .sharding_strategy = strategy});
      for (const int64_t layers : {2, 6}) EXPECT_EQ(train(layers), 4) << layers << " layers";
    }
  }
}

TEST_F(Agreements, AreFourInAReplicatedStepToo) {
  restart({.overlap_communication = true, .transport = Transport::Mpi});
  EXPECT_EQ(train(2), 4);
}

TEST_F(Agreements, NameARankThatLeavesAKnownOrderWithinFiveSeconds) {
  for (const auto transport : {Transport::Mpi, Transport::Auto}) {
    restart(
        {.overlap_communication = true, .transport = transport, .sharding_strategy = FULL_SHARD});
    auto start = std::chrono::steady_clock::now();
    const auto stray = [&](int step) {
      start = std::chrono::steady_clock::now();
      if (step == 6 && rank == 1) accelerator->wait_for_everyone();
    };
    EXPECT_TRUE(refuses([&] { train(4, stray); },
                        {"does not match", "rank 1:", "wait_for_everyone()", "optimizer.step()"}));
    EXPECT_LT(std::chrono::steady_clock::now() - start, std::chrono::seconds(5));
  }
}

}  // namespace
}  // namespace accel::tests
