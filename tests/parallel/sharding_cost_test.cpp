// The memory and traffic of each strategy, measured from outside accel.
#include <mpi.h>

#include "support/memory.hpp"
#include "support/training.hpp"

namespace {

std::atomic<double> bytes_sent = 0;
std::atomic<int64_t> gathers = 0;

// Adds what a rank sends in the best algorithm for a collective.
void count(int items, MPI_Datatype type, MPI_Comm comm, bool is_reduction) {
  int width = 0;
  int ranks = 0;
  PMPI_Type_size(type, &width);
  PMPI_Comm_size(comm, &ranks);
  bytes_sent += (is_reduction ? 2.0 / ranks : 1.0) * items * width * (ranks - 1);
}

}  // namespace

// MPI's profiling interface lets a program stand between a library and MPI.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int MPI_Allreduce(const void* in, void* out, int items, MPI_Datatype type, MPI_Op op,
                  MPI_Comm comm) {
  count(items, type, comm, /*is_reduction=*/true);
  return PMPI_Allreduce(in, out, items, type, op, comm);
}

int MPI_Allgather(const void* in, int items, MPI_Datatype type, void* out, int out_items,
                  MPI_Datatype out_type, MPI_Comm comm) {
  count(items, type, comm, /*is_reduction=*/false);
  ++gathers;
  return PMPI_Allgather(in, items, type, out, out_items, out_type, comm);
}

int MPI_Alltoall(const void* in, int items, MPI_Datatype type, void* out, int out_items,
                 MPI_Datatype out_type, MPI_Comm comm) {
  count(items, type, comm, /*is_reduction=*/false);
  return PMPI_Alltoall(in, items, type, out, out_items, out_type, comm);
}

int MPI_Isend(const void* in, int items, MPI_Datatype type, int destination, int tag, MPI_Comm comm,
              MPI_Request* request) {
  int width = 0;
  PMPI_Type_size(type, &width);
  bytes_sent += 1.0 * items * width;
  return PMPI_Isend(in, items, type, destination, tag, comm, request);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace accel::tests {
namespace {

using enum ShardingStrategy;

constexpr int64_t width = 512;
constexpr int64_t layers = 32;
constexpr int64_t layer_elements = width * (width + 1);
constexpr double model_bytes = 4.0 * layers * layer_elements;

torch::nn::Sequential make_stack() {
  torch::nn::Sequential net;
  for (int layer = 0; layer < layers; ++layer) net->push_back(torch::nn::Linear(width, width));
  return net;
}

class ShardingCost : public RankTest {
 protected:
  void SetUp() override { ACCEL_REQUIRE_RANKS(2); }

  // Under MPI nothing lies in shared memory, which the heap's figures would miss.
  void use(ShardingStrategy strategy, Options options = {}) {
    options.transport = Transport::Mpi;
    errors_of([&] { restart(sharded(strategy, std::move(options))); });
    EXPECT_TRUE(trains_like_one_process({.updates = 1, .optimizers = {make_sgd}}));  // Warms up.
  }

  /// In the second step, as a multiple of the model's size.
  double sent_per_step() {
    const auto net = make_stack();
    torch::optim::SGD sgd(net->parameters(), 0.1);
    const auto [model, optimizer] = accelerator->prepare(net, sgd);
    for (int step = 0; step < 2; ++step) {
      bytes_sent = 0;
      accelerator->backward(model(inputs).sum());
      optimizer.step();
      optimizer.zero_grad();
    }
    return bytes_sent / model_bytes;
  }

  at::Tensor inputs = at::ones({1, width});
};

TEST_F(ShardingCost, EachStrategyHoldsWhatZeroSays) {
  REQUIRE_PLAIN_MALLOC();
  for (const auto strategy :
       {NO_SHARD, SHARD_OPTIMIZER, SHARD_GRAD_OP, FULL_SHARD, HYBRID_SHARD, HYBRID_SHARD_ZERO2}) {
    SCOPED_TRACE(static_cast<int>(strategy));
    use(strategy, {.gradient_accumulation_steps = 3});
    const int shards = accelerator->state().mesh.size(Axis::Shard);
    const double part = 1.0 / shards;
    const bool frees = strategy == FULL_SHARD || strategy == HYBRID_SHARD;
    const double start = heap_bytes();
    const auto held = [&] { return (heap_bytes() - start) / model_bytes; };
    const auto net = make_stack();
    torch::optim::AdamW adamw(net->parameters());
    const auto [model, optimizer] = accelerator->prepare(net, adamw);
    const double weights = held();
    EXPECT_NEAR(weights, frees ? part : 1, 0.03);
    {
      const auto loss = model(inputs).sum();
      EXPECT_NEAR(held() - weights, frees ? 2.0 / layers : 0, 0.02) << "gathered weights";
    }
    const double before_backward = held();
    const auto micro_batch = [&, &prepared = model] {
      const auto scope = accelerator->accumulate();
      accelerator->backward(prepared(inputs).sum());
    };
    micro_batch();
    EXPECT_NEAR(held() - before_backward, strategy <= SHARD_OPTIMIZER ? 1 : part, 0.03)
        << "gradients";
    micro_batch();
    micro_batch();
    const double before_step = held();
    optimizer.step();
    EXPECT_NEAR(held() - before_step, 2 * part, 0.03) << "the optimizer's state";
    optimizer.zero_grad();
    MemoryOptions options{
        .sharding_strategy = strategy, .dp_shard_size = shards, .largest_unit = layer_elements};
    const auto estimated = [&] {
      return static_cast<double>(estimate_memory(layers * layer_elements, options).total()) /
             model_bytes;
    };
    const double plain = estimated();
    options.gradient_accumulation_steps = 3;
    for (int index = 0; index < 3; ++index) {
      micro_batch();
      if (index == 1) {
        EXPECT_NEAR(held(), estimated(), 0.1) << "between backward and step";
      }
      optimizer.step();
      optimizer.zero_grad();
      // Activations meet no more gradients than without accumulation.
      if (index < 2) {
        EXPECT_NEAR(held(), plain, 0.1) << "after the step of micro-batch " << index;
      }
    }
  }
}

TEST_F(ShardingCost, MixedPrecisionLeavesNoCopiesOfWeightsInTheGraph) {
  REQUIRE_PLAIN_MALLOC();
  errors_of([&] { restart(sharded(FULL_SHARD, {.mixed_precision = PrecisionType::BF16})); });
  const auto model = accelerator->prepare(make_stack());
  model(inputs);  // Allocates the two buffers into which units are gathered.
  const double start = heap_bytes();
  const auto output = model(inputs);
  EXPECT_LT((heap_bytes() - start) / model_bytes, 0.02);
}

TEST_F(ShardingCost, EachStageSendsWhatZeroSays) {
  use(NO_SHARD);
  const double replicated = sent_per_step();
  EXPECT_NEAR(replicated, 2.0 * (ranks - 1) / ranks, 0.01);
  for (const auto strategy : {SHARD_OPTIMIZER, SHARD_GRAD_OP}) {
    use(strategy);
    EXPECT_NEAR(sent_per_step() / replicated, 1, 0.01);
  }
  // The last two units are still whole when backward begins, and the first is not needed in it.
  const double gathered = 0.5 * ((2 * layers) - 3) / layers;
  for (const bool prefetches : {false, true}) {
    use(FULL_SHARD, {.overlap_communication = prefetches});
    EXPECT_NEAR(sent_per_step() / replicated, 0.5 + gathered, 0.01);
  }
  errors_of([&] {
    restart(
        sharded(FULL_SHARD, {.transport = Transport::Mpi, .mixed_precision = PrecisionType::BF16}));
  });
  EXPECT_NEAR(sent_per_step() / replicated, 0.5 + (gathered / 2), 0.01);
  restart({.transport = Transport::Mpi, .comm_hook = DDPCommunicationHookType::BF16});
  EXPECT_NEAR(sent_per_step() / replicated, 0.5, 0.01);
}

TEST_F(ShardingCost, PrefetchingFetchesOneUnitAheadAtTheChosenMoment) {
  const auto units_fetched = [&](const Options& options) {
    use(FULL_SHARD, options);
    const auto net = make_stack();
    const auto model = accelerator->prepare(net);
    Numbers counts;
    const auto note = [&] { counts.push_back(gathers); };
    // Units 4 and 5 are still whole in backward. Two notes surround unit 3's first gradient.
    net->parameters()[7].register_hook([&](const auto&) { note(); });
    for (int step = 0; step < 2; ++step) {
      counts.clear();
      gathers = 0;
      at::Tensor x = inputs;
      for (int layer = 0; layer < 6; ++layer) {
        x = net->ptr(layer)->as<torch::nn::Linear>()->forward(x);
        if (layer == 0) note();
        if (layer == 2) x.register_hook([&](const auto&) { note(); });
      }
      gathers = 0;
      accelerator->backward(x.sum());
    }
    return counts;
  };
  using enum BackwardPrefetch;
  const auto with = [](BackwardPrefetch backward, bool forward) {
    return Options{.backward_prefetch = backward, .forward_prefetch = forward};
  };
  EXPECT_EQ(units_fetched(with(NO_PREFETCH, false)), (Numbers{1, 1, 1}));
  EXPECT_EQ(units_fetched(with(BACKWARD_PRE, true)), (Numbers{2, 2, 2}));
  EXPECT_EQ(units_fetched(with(BACKWARD_POST, false)), (Numbers{1, 1, 2}));
}

TEST_F(ShardingCost, MemoryStaysFlatOverManySteps) {
  REQUIRE_PLAIN_MALLOC();
  restart(sharded(FULL_SHARD, {.overlap_communication = ranks == 2}));
  const auto net = make_mlp();
  const auto plain = make_adamw(net->parameters());
  const auto [model, optimizer] = accelerator->prepare(net, *plain);
  const Batch batch = batch_at({});
  double heap = 0;
  double shared = 0;
  for (int step = -50; step < 400; ++step) {
    if (step == 0) std::tie(heap, shared) = std::pair(heap_bytes(), status_bytes("RssShmem:"));
    accelerator->backward(at::mse_loss(checkpoint(model, batch.data), batch.target));
    optimizer.step();
    optimizer.zero_grad();
  }
  EXPECT_LT(heap_bytes() - heap, 12 << 10);
  EXPECT_LT(status_bytes("RssShmem:") - shared, 100 << 10);
}

}  // namespace
}  // namespace accel::tests
