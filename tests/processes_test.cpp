#include <thread>

#include "support/checks.hpp"

namespace accel::tests {
namespace {

using Processes = RankTest;

TEST_F(Processes, KnowTheirPlaceInTheJob) {
  EXPECT_EQ(rank, detail::launched_rank());
  EXPECT_EQ(ranks, detail::launched_ranks());
  EXPECT_EQ(accelerator->local_process_index(), rank);
  EXPECT_EQ(accelerator->is_main_process(), rank == 0);
  EXPECT_EQ(accelerator->is_last_process(), rank == ranks - 1);
  EXPECT_EQ(accelerator->distributed_type(),
            ranks == 1 ? DistributedType::NO : DistributedType::MULTI_CPU);
  EXPECT_EQ(accelerator->state().mesh.data_rank(), rank);
  EXPECT_EQ(accelerator->state().backend, ranks == 1 ? "none" : "shared windows");
}

TEST_F(Processes, HaveOneAcceleratorAtATime) {
  EXPECT_EQ(&Accelerator::instance(), accelerator.get());
  EXPECT_TRUE(refuses([] { const Accelerator second; }, {"already exists"}));
  accelerator.reset();
  EXPECT_TRUE(refuses([] { Accelerator::instance(); }, {"there is no Accelerator"}));
  restart({.transport = Transport::Mpi});
  EXPECT_EQ(accelerator->state().backend, ranks == 1 ? "none" : "MPI");
}

TEST_F(Processes, MustAgreeOnTheirOptions) {
  ACCEL_REQUIRE_RANKS(2);
  EXPECT_TRUE(refuses([&] { restart({.gradient_accumulation_steps = rank + 1}); },
                      {"gradient_accumulation_steps=1", "gradient_accumulation_steps=2"}));
}

TEST_F(Processes, PrintOncePerHost) {
  ::testing::internal::CaptureStdout();
  accelerator->print("loss", 0.5, 3);
  EXPECT_EQ(::testing::internal::GetCapturedStdout(), rank == 0 ? "loss 0.5 3\n" : "");
}

TEST_F(Processes, RunWorkOnTheNamedRanksOnly) {
  std::string calls;
  accelerator->on_main_process([&] { calls += "main "; });
  accelerator->on_local_main_process([&] { calls += "local "; });
  accelerator->on_last_process([&] { calls += "last"; });
  EXPECT_EQ(calls, std::string(rank == 0 ? "main local " : "") + (rank == ranks - 1 ? "last" : ""));
  EXPECT_TRUE(refuses([&] { accelerator->on_process(ranks, [] {}); }, {"on_process() names rank"}));
}

TEST_F(Processes, LetTheMainProcessFinishFirst) {
  int64_t moment = 0;
  accelerator->main_process_first([&] {
    if (rank == 0) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    moment = std::chrono::steady_clock::now().time_since_epoch().count();
  });
  const auto moments = accelerator->gather_object(moment);
  EXPECT_GT(moments[0], 0);
  EXPECT_EQ(moments[0], std::ranges::min(moments));
}

TEST_F(Processes, AllHearOfAFailureInTheMainProcessesTurn) {
  int calls = 0;
  const auto download = [&] {
    ++calls;
    throw Error("no network");
  };
  EXPECT_TRUE(refuses([&] { accelerator->main_process_first(download); }, {"no network"}));
  EXPECT_EQ(calls, rank == 0 ? 1 : 0);
}

TEST_F(Processes, SplitItemsIntoContiguousParts) {
  for (const int64_t count : {0, 1, 7}) {
    const Numbers own = accelerator->split_between_processes(count_to(count));
    EXPECT_EQ(std::ssize(own), (count / ranks) + (rank < count % ranks ? 1 : 0));
    EXPECT_EQ(accelerator->gather_object(own), count_to(count));
  }
  const std::map<std::string, at::Tensor> columns{{"id", at::arange(5)}};
  const auto padded = accelerator->split_between_processes(columns, {.apply_padding = true});
  const std::vector<Numbers> by_ranks{
      {0, 1, 2, 3, 4}, {0, 1, 2, 3, 4, 4}, {0, 1, 2, 3, 4, 4}, {0, 1, 2, 4, 3, 4, 4, 4}};
  EXPECT_EQ(numbers_of(accelerator->gather(padded.at("id"))), by_ranks.at(ranks - 1));
}

TEST_F(Processes, SeeOneRanksTriggerOnce) {
  EXPECT_FALSE(accelerator->check_trigger());
  if (rank == ranks - 1) accelerator->set_trigger();
  EXPECT_TRUE(accelerator->check_trigger());
  EXPECT_FALSE(accelerator->check_trigger());
}

TEST_F(Processes, ShareASeedUnlessItIsDeviceSpecific) {
  set_seed(5);
  EXPECT_TRUE(same_on_all_ranks(at::rand({8})));
  set_seed(5, {.device_specific = true});
  const auto masks = accelerator->gather(at::dropout(at::ones({1, 64}), 0.5, true));
  EXPECT_EQ(std::get<0>(at::unique_dim(masks, 0)).size(0), ranks);
}

TEST_F(Processes, SameOnAllRanksNoticesOneBitOrAShape) {
  ACCEL_REQUIRE_RANKS(2);
  EXPECT_TRUE(same_on_all_ranks(at::full({2}, std::nan(""))));
  EXPECT_FALSE(same_on_all_ranks(at::full({2}, rank == 1 ? -0.0 : 0.0)));
  EXPECT_TRUE(contains(same_on_all_ranks(at::ones({rank})).message(), {"rank 1 holds float32[1]"}));
}

}  // namespace
}  // namespace accel::tests
