// One conformance suite for every transport.
#include "comm/communicator.hpp"

#include <sys/resource.h>

#include <thread>

#include "api/runtime.hpp"
#include "comm/gpu/device_communicator.hpp"
#include "comm/gpu/packed_parts.hpp"
#include "comm/mpi/connection.hpp"
#include "comm/shm/shared_window_communicator.hpp"
#include "comm/store/rendezvous.hpp"
#include "support/checks.hpp"
#include "support/gpu/simulated_gpu.hpp"

namespace accel::tests {
namespace {

using detail::Communicator;
using detail::ReduceOp;

detail::StoreConnection meet_in_store(const std::shared_ptr<detail::Watch>& watch) {
  static const int port = [] {
    const Accelerator job;
    return job.broadcast_object(job.is_main_process() ? detail::serve_store({.host = "127.0.0.1"})
                                                      : 0);
  }();
  return connect_store({.address = {.host = "127.0.0.1", .port = port},
                        .is_served = true,
                        .rank = detail::launched_rank(),
                        .ranks = detail::launched_ranks(),
                        .patience = watch->timeout()},
                       watch);
}

// "Two hosts" gives the even and the odd ranks a host each. With three ranks their sizes differ.
std::shared_ptr<Communicator> connect(std::string_view transport) {
  if (transport == "Single") return detail::make_single_communicator();
  const auto watch = std::make_shared<detail::Watch>(std::chrono::minutes(1));
  if (transport == "Store") return meet_in_store(watch).transport;
  if (transport == "Backend") {
    const auto [store, host] = meet_in_store(watch);
    return make_backend_communicator(host, at::kCPU, simulated_gpus(), store);
  }
  detail::start_mpi();
  auto mpi = connect_mpi(std::nullopt, watch);
  if (transport == "Mpi") return mpi;
  return make_shared_window_communicator(mpi, transport == "TwoHosts" ? mpi->rank() % 2 : 0);
}

// Small whole numbers, so that sums are exact in every dtype.
at::Tensor contribution(int rank, int64_t count, at::ScalarType dtype) {
  return on_device((at::arange(count) * (rank + 3)).remainder(23).to(dtype));
}

at::Tensor all_contributions(int ranks, int64_t count, at::ScalarType dtype) {
  std::vector<at::Tensor> parts(ranks);
  for (int rank = 0; rank < ranks; ++rank) parts[rank] = contribution(rank, count, dtype);
  return at::stack(parts);
}

class Transports : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    const std::string_view asked = GetParam();
    if ((asked == "Gpus") == (std::getenv("ACCEL_DEVICE") == std::string_view("cpu"))) {
      GTEST_SKIP() << "is for another device";
    }
    const bool needs_mpi = asked == "Mpi" || asked == "SharedWindows" || asked == "TwoHosts";
    if (needs_mpi && !is_mpi_available()) GTEST_SKIP() << "needs MPI";
    if (asked == "Gpus") errors_of([&] { job.emplace(); });
    group = job ? detail::live_runtime()->job.world : connect(asked);
    rank = group->rank();
    size = group->size();
  }

  std::optional<Accelerator> job;
  std::shared_ptr<Communicator> group;
  int rank = 0;
  int size = 0;
};

TEST_P(Transports, IsTheOneThatWasAskedFor) {
  const std::string_view asked = GetParam();
  std::string expected = asked == "Single" ? "none" : "MPI";
  if (asked == "SharedWindows" && size > 1) expected = "shared windows";
  if (asked == "TwoHosts" && size > 2) expected = "shared windows within hosts, MPI between them";
  if (asked == "Store") expected = "TCPStore";
  if (asked == "Backend") expected = "late, with TCPStore for host memory";
  if (asked == "Gpus") expected = size > 1 ? "host memory" : "none";
  EXPECT_TRUE(job ? contains(group->transport(), {expected})
                  : AssertionResult(group->transport() == expected))
      << group->transport();
  EXPECT_EQ(size, asked == "Single" ? 1 : detail::launched_ranks());
}

TEST_P(Transports, ThrowsRankLostWhenARankHasLeftAndOnEveryLaterCall) {
  const std::string_view asked = GetParam();
  if (size == 1 || (asked != "Mpi" && asked != "Store" && asked != "SharedWindows"))
    GTEST_SKIP() << "has no waits of its own";
  group->require_same("the last meeting");
  if (rank == size - 1) {
    // Open MPI would hand the others' unanswered messages to a later test's communicator.
    static auto* const never_freed = new std::vector<std::shared_ptr<Communicator>>;
    never_freed->push_back(group);
    return group->watch().leave();
  }
  const auto lost_in = [](const std::function<void()>& call) -> std::string {
    try {
      call();
    } catch (const RankLost& error) {
      return error.what();
    }
    return "nothing was thrown";
  };
  EXPECT_TRUE(contains(lost_in([&] { group->require_same("a meeting without it"); }),
                       {fmt::format("rank {} left the job", size - 1), "the last meeting"}));
  EXPECT_TRUE(contains(lost_in([&] { group->all_reduce_number(1, ReduceOp::Sum); }),
                       {"an earlier wait for the other ranks failed"}));
}

TEST_P(Transports, GivesEachRankItsRowFromEveryRank) {
  const auto rows_of = [&](int source) {
    return contribution(source, int64_t{7} * size, at::kShort);
  };
  const auto received = on_device(at::empty({size, 7}, at::kShort));
  group->all_to_all(received, rows_of(rank));
  for (int source = 0; source < size; ++source) {
    EXPECT_TRUE(close(received[source], rows_of(source).view({size, 7})[rank]));
  }
}

TEST_P(Transports, GathersAndReducesListsOfUnevenParts) {
  std::vector<detail::PartedTensor> tensors;
  for (const auto dtype : {at::kFloat, at::kBFloat16, at::kComplexDouble}) {
    for (const int64_t count : {1, 0, 5, 700'001}) {
      const auto own = detail::even_part(count, size, rank);
      tensors.push_back({.elements = count,
                         .dtype = dtype,
                         .part = on_device(at::ones({own.size()}, dtype)),
                         .whole = contribution(rank, count, at::kFloat).mul(size).to(dtype),
                         .accumulates = count == 5});
    }
  }
  // The form for GPUs is plain tensor code, so the CPU's transports check it too.
  for (const bool packs : {false, true}) {
    auto copies = tensors;
    for (auto& copy : copies)
      std::tie(copy.part, copy.whole) = std::pair(copy.part.clone(), copy.whole.clone());
    (packs ? detail::reduce_packed : detail::reduce_parts)(*group, copies, device());
    (packs ? detail::gather_packed : detail::gather_parts)(*group, copies, device());
    for (const auto& tensor : copies) {
      const auto sum = all_contributions(size, tensor.elements, at::kDouble).sum(0);
      EXPECT_TRUE(close(tensor.whole, sum + (tensor.accumulates ? 1 : 0), 1e-5));
    }
  }
}

TEST_P(Transports, ReducesEveryDtypeWithEveryOperation) {
  for (const auto dtype : {at::kByte, at::kChar, at::kShort, at::kInt, at::kLong, at::kHalf,
                           at::kBFloat16, at::kFloat, at::kDouble}) {
    for (const int64_t count : {0, 1, 5003}) {
      const auto all = all_contributions(size, count, at::kDouble);
      const auto reduced = [&](ReduceOp op) {
        auto tensor = contribution(rank, count, dtype);
        group->all_reduce(tensor, op);
        return tensor;
      };
      EXPECT_TRUE(close(reduced(ReduceOp::Sum), all.sum(0), 0)) << dtype;
      EXPECT_TRUE(close(reduced(ReduceOp::Min), all.amin(0), 0)) << dtype;
      EXPECT_TRUE(close(reduced(ReduceOp::Max), all.amax(0), 0)) << dtype;
      if (!at::isFloatingType(dtype)) continue;
      const double tolerance = c10::elementSize(dtype) == 2 ? 0.07 : 1e-5;
      EXPECT_TRUE(close(reduced(ReduceOp::Mean), all.mean(0), tolerance)) << dtype;
    }
  }
}

TEST_P(Transports, LetsNanWinAMinimumOrMaximum) {
  constexpr double nan = std::numeric_limits<double>::quiet_NaN();
  constexpr double infinity = std::numeric_limits<double>::infinity();
  const auto values_of = [&](int owner) {
    const double index = owner;
    auto values =
        at::tensor({index - 1.5, -index, index * 1e-3, infinity, -infinity}).repeat({size});
    values[owner * int64_t{5}] = owner % 2 == 0 ? nan : -nan;
    return at::cat({values, at::tensor({index - 1.5})});
  };
  std::vector<at::Tensor> parts(size);
  for (int owner = 0; owner < size; ++owner) parts[owner] = values_of(owner);
  for (const auto dtype : {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble}) {
    const auto all = at::stack(parts).to(dtype);
    for (const ReduceOp op : {ReduceOp::Min, ReduceOp::Max}) {
      const auto tensor = on_device(all[rank].clone());
      group->all_reduce(tensor, op);
      EXPECT_TRUE(tensor.cpu().allclose(op == ReduceOp::Min ? all.amin(0) : all.amax(0), 0, 0,
                                        /*equal_nan=*/true))
          << dtype;
    }
  }
}

TEST_P(Transports, ReducesMoreThanItsScratchMemoryHolds) {
  constexpr int64_t count = 1'300'007;
  const auto tensor = contribution(rank, count, at::kFloat);
  group->all_reduce(tensor, ReduceOp::Sum);
  EXPECT_TRUE(close(tensor, all_contributions(size, count, at::kFloat).sum(0), 0));
}

TEST_P(Transports, ReducesASliceOfItsOwnMemoryAndNothingAroundIt) {
  const auto memory = group->allocate(9000, at::kDouble);
  EXPECT_TRUE(close(memory, at::zeros({9000}), 0));
  auto expected = memory.copy_(contribution(rank, 9000, at::kDouble)).clone();
  expected.slice(0, 17, 8001) =
      all_contributions(size, 9000, at::kDouble).sum(0).slice(0, 17, 8001);
  group->all_reduce(memory.slice(0, 17, 8001), ReduceOp::Sum);
  group.reset();
  EXPECT_TRUE(close(memory, expected, 0));
}

TEST_P(Transports, GivesAllRanksAndEveryRerunTheSameBits) {
  torch::manual_seed(rank);
  const auto own = on_device(at::randn({40001}));
  const auto first = own.clone();
  const auto second = own.clone();
  group->all_reduce(first, ReduceOp::Mean);
  group->all_reduce(second, ReduceOp::Mean);
  EXPECT_TRUE(first.equal(second));
  const auto all = at::empty({size, 40001}, own.options());
  group->all_gather(all, first);
  EXPECT_TRUE(all.equal(first.expand_as(all)));
}

TEST_P(Transports, RefusesToAverageIntegers) {
  EXPECT_TRUE(refuses([&] { group->all_reduce(at::ones({2}, at::kLong), ReduceOp::Mean); },
                      {"cannot average int64[2]"}));
}

TEST_P(Transports, BroadcastsFromEachRankAndGathersInRankOrder) {
  for (const int64_t count : {0, 1, 7, 8, 600, 70000}) {
    const auto all = on_device(at::empty({size, count}, at::kLong));
    group->all_gather(all, contribution(rank, count, at::kLong));
    EXPECT_TRUE(close(all, all_contributions(size, count, at::kLong), 0));
    for (int root = 0; root < size; ++root) {
      const auto tensor = contribution(rank, count, at::kLong);
      group->broadcast(tensor, root);
      EXPECT_TRUE(close(tensor, all[root], 0));
    }
  }
}

TEST_P(Transports, KeepsManyQuickExchangesApart) {
  for (int64_t round = 0; round < 100; ++round) {
    ASSERT_EQ(group->all_gather_number((round * 10) + rank),
              numbers_of(at::arange(size) + (round * 10)));
  }
}

TEST_P(Transports, GathersBytesOfAnyLength) {
  const auto parts = group->all_gather_bytes(std::string(size_t{3} * rank, '\0'));
  ASSERT_EQ(std::ssize(parts), size);
  for (int other = 0; other < size; ++other) {
    EXPECT_EQ(parts[other], std::string(size_t{3} * other, '\0'));
  }
}

TEST_P(Transports, DeliversMessagesInOrder) {
  if (size == 1) {
    EXPECT_TRUE(refuses([&] { connect("Single")->send_bytes("", 1); }, {"the only process"}));
    return;
  }
  const std::vector<std::string> messages{"first", "", std::string(300000, 'x')};
  for (const auto& message : messages) {
    if (rank > 0) {
      EXPECT_EQ(group->receive_bytes(rank - 1), message);
    }
    if (rank + 1 < size) group->send_bytes(message, rank + 1);
  }
  for (const int64_t count : {3, 0, 5003}) {
    const auto tensor = contribution(rank, count, at::kShort);
    if (rank + 1 < size) group->send(tensor, rank + 1);
    if (rank == 0) continue;
    group->receive(tensor, rank - 1);
    EXPECT_TRUE(close(tensor, contribution(rank - 1, count, at::kShort), 0));
  }
}

TEST_P(Transports, SplitsIntoGroupsThatWorkApart) {
  const auto part = group->split(rank / 2);
  const int first = rank / 2 * 2;
  const int members = std::min(2, size - first);
  EXPECT_EQ(part->rank(), rank - first);
  EXPECT_EQ(part->all_gather_number(rank), numbers_of(at::arange(first, first + members)));
  EXPECT_EQ(part->all_reduce_number(rank, ReduceOp::Max), first + members - 1);
  const auto tensor = on_device(at::full({2}, rank));
  part->all_reduce(tensor, ReduceOp::Min);
  EXPECT_EQ(numbers_of(tensor), Numbers(2, first));
}

TEST_P(Transports, LetsNoRankLeaveABarrierBeforeTheLastArrives) {
  const auto now = [] { return std::chrono::steady_clock::now().time_since_epoch().count(); };
  if (rank == size - 1) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  const int64_t arrived = now();
  group->barrier();
  const int64_t left = now();
  EXPECT_GE(left, std::ranges::max(group->all_gather_number(arrived)));
}

INSTANTIATE_TEST_SUITE_P(, Transports,
                         ::testing::Values("Single", "Mpi", "SharedWindows", "TwoHosts", "Store",
                                           "Backend", "Gpus"),
                         [](const auto& transport) { return transport.param; });

// Shared memory is a file, so a limit on the size of files makes it short.
class ShortMemory {
 public:
  ShortMemory() {
    getrlimit(RLIMIT_FSIZE, &saved_);
    const rlimit low{.rlim_cur = 1 << 20, .rlim_max = saved_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &low);
  }
  ~ShortMemory() { setrlimit(RLIMIT_FSIZE, &saved_); }

 private:
  rlimit saved_{};
};

TEST(SharedWindows, FallBackToMpiWhereMemoryIsShortFromTheStart) {
  if (!is_mpi_available()) GTEST_SKIP() << "needs MPI";
  detail::start_mpi();
  const ShortMemory shortage;
  const auto group = connect("SharedWindows");
  EXPECT_EQ(group->transport(), "MPI");
  EXPECT_EQ(group->all_reduce_number(1, ReduceOp::Sum), group->size());
}

TEST(SharedWindows, UsePrivateMemoryAndSaySoWhereItRunsShortLater) {
  if (!is_mpi_available()) GTEST_SKIP() << "needs MPI";
  ACCEL_REQUIRE_RANKS(2);
  const auto group = connect("SharedWindows");
  const ShortMemory shortage;
  at::Tensor memory;
  EXPECT_TRUE(contains(errors_of([&] { memory = group->allocate(1 << 20, at::kFloat); }),
                       {"could not get 4 MiB of shared memory"}));
  group->all_reduce(memory.fill_(1), ReduceOp::Sum);
  EXPECT_TRUE(close(memory, at::full({1 << 20}, group->size()), 0));
}

}  // namespace
}  // namespace accel::tests
