#include "parallel/pipeline/schedule.hpp"

#include <numeric>
#include <random>

#include "support/checks.hpp"

namespace accel::tests {
namespace {

using detail::Action;
using detail::PipelineShape;

std::vector<PipelineShape> shapes_for(int ranks, int micro_batches) {
  using enum PipelineSchedule;
  std::vector<PipelineShape> shapes;
  for (const bool buffers : {false, true}) {
    for (const auto& [order, laps] : {std::pair(FThenB, 1),
                                      {OneFOneB, 1},
                                      {Eager1F1B, 1},
                                      {VPP, 2},
                                      {VPP, 3},
                                      {ZBH1, 1},
                                      {ZBVPP, 2},
                                      {ZBVPP, 3}}) {
      if (ranks > 1 || laps == 1)
        shapes.push_back({order, ranks, laps, micro_batches, true, buffers});
    }
  }
  return shapes;
}

std::string text_of(const PipelineShape& shape) {
  return fmt::format("schedule {}, {} ranks x {}, {} micro-batches, buffers={}",
                     static_cast<int>(shape.order), shape.ranks, shape.stages_per_rank,
                     shape.micro_batches, shape.buffers_sends);
}

TEST(Schedules, UpTo64RanksTheyEndWithTheBubbleThatTheoryGives) {
  for (int ranks = 1; ranks <= 64; ++ranks) {
    for (const PipelineShape& shape : shapes_for(ranks, ranks <= 16 ? 2 * ranks : ranks)) {
      if (shape.splits_backward()) continue;
      // Interleaved ranks that must meet for each transfer keep in step only at equal times.
      const double backward = shape.order == PipelineSchedule::VPP && !shape.buffers_sends ? 1 : 2;
      const double work = shape.micro_batches * shape.stages_per_rank * (1 + backward);
      const auto time = simulate(plan_schedule(shape), shape, backward);
      ASSERT_DOUBLE_EQ((time.value_or(0) - work) / work,
                       (ranks - 1.0) / (shape.micro_batches * shape.stages_per_rank))
          << text_of(shape);
    }
  }
}

// Table 2 of "Zero Bubble Pipeline Parallelism" has (p - 1)(F + B - W), against 1F1B's
// (p - 1)(F + B + W). Here a stage's F is 1, and B and W are equal.
TEST(Schedules, TheZeroBubbleOnesIdleAsLongAsTheirPaperSays) {
  for (int ranks = 1; ranks <= 32; ++ranks) {
    for (const PipelineShape& shape : shapes_for(ranks, 2 * ranks)) {
      if (!shape.splits_backward()) continue;
      const double work = 3.0 * shape.micro_batches * shape.stages_per_rank;
      ASSERT_DOUBLE_EQ(simulate(plan_schedule(shape), shape, 2).value_or(0) - work, ranks - 1)
          << text_of(shape);
    }
  }
}

TEST(Schedules, AnyNumberOfMicroBatchesRunsEachPieceOnceWithoutDeadlock) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 60; ++trial) {
    for (PipelineShape shape :
         shapes_for(static_cast<int>(1 + (random() % 12)), static_cast<int>(1 + (random() % 30)))) {
      shape.trains = trial % 4 != 0;
      const auto schedule = plan_schedule(shape);
      ASSERT_TRUE(simulate(schedule, shape, 2)) << text_of(shape);
      for (const auto& actions : schedule) {
        const int pieces = shape.micro_batches * shape.stages_per_rank;
        ASSERT_EQ(std::set(actions.begin(), actions.end()).size(), actions.size());
        ASSERT_EQ(std::ranges::count(actions, Action::Kind::Forward, &Action::kind), pieces);
        ASSERT_EQ(std::ranges::count(actions, Action::Kind::Backward, &Action::kind),
                  shape.trains ? pieces : 0);
        ASSERT_EQ(std::ranges::count(actions, Action::Kind::WeightGradients, &Action::kind),
                  shape.splits_backward() ? pieces : 0);
      }
    }
  }
}

TEST(Schedules, OneFOneBHoldsNoMoreMicroBatchesThanThereAreStagesFromItsOwnOn) {
  const auto schedule = plan_schedule(PipelineShape{PipelineSchedule::OneFOneB, 4, 1, 20});
  for (int rank = 0; rank < 4; ++rank) {
    int held = 0;
    int most = 0;
    for (const Action& action : schedule[rank]) {
      if (action.kind == Action::Kind::Forward) most = std::max(most, ++held);
      if (action.kind == Action::Kind::Backward) --held;
    }
    EXPECT_EQ(most, 4 - rank);
  }
}

TEST(Schedules, TheSimulatorFindsTheDeadlockOfSendsThatAssumeBuffers) {
  PipelineShape shape{PipelineSchedule::OneFOneB, 2, 1, 4, true, true};
  const auto schedule = plan_schedule(shape);
  shape.buffers_sends = false;
  EXPECT_FALSE(simulate(schedule, shape, 2));
}

TEST(Schedules, NoOtherCutHasACheaperDearestStage) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 300; ++trial) {
    Numbers costs(3 + (random() % 6));
    for (int64_t& cost : costs) cost = static_cast<int64_t>(random() % 3 * (random() % 20));
    const auto dearest = [&](int64_t second, int64_t third) {
      const auto first = costs.begin();
      return std::max({std::reduce(first, first + second),
                       std::reduce(first + second, first + third),
                       std::reduce(first + third, costs.end())});
    };
    const auto begins = detail::balance_stages(costs, 3);
    ASSERT_EQ(begins.size(), 3U);
    for (int64_t second = 1; second < std::ssize(costs); ++second) {
      for (int64_t third = second + 1; third < std::ssize(costs); ++third)
        ASSERT_LE(dearest(begins[1], begins[2]), dearest(second, third));
    }
  }
}

}  // namespace
}  // namespace accel::tests
