#include "support/training.hpp"

namespace accel::tests {
namespace {

using BatchSizeSearch = RankTest;

// A real failure of LibTorch's allocator.
void run_out_of_memory() { at::empty({int64_t{1} << 60}, at::kByte); }

TEST_F(BatchSizeSearch, ShrinksByATenthUntilEveryRankFits) {
  Numbers tried;
  const int64_t size = accelerator->find_executable_batch_size([&](int64_t candidate) {
    tried.push_back(candidate);
    if (candidate > 100 - (10 * rank)) throw std::bad_alloc();
  });
  const Numbers sizes{128, 115, 103, 92, 82, 73, 65};
  EXPECT_EQ(tried, Numbers(sizes.begin(), sizes.begin() + 3 + ranks));
  EXPECT_EQ(size, tried.back());
}

TEST_F(BatchSizeSearch, RecoversWhenOneRankFailsInTheMiddleOfTraining) {
  for (const bool overlap : {false, true}) {
    for (const bool in_backward : {false, true}) {
      restart({.gradient_accumulation_steps = 2,
               .bucket_cap_mb = 1e-4,
               .overlap_communication = overlap,
               .scaler = {.enabled = true}});
      const auto train = [&](int64_t size) {
        // At size 5 the last rank fails in an open window, and at 4 in a closing micro-batch.
        const auto make_problem = [&] {
          Problem problem = mlp_problem();
          const bool is_oracle = problem.module->parameters()[0].equal(make_mlp()->parameters()[0]);
          problem.loss = [&, inner = problem.loss, is_oracle](const Batch& batch, Place place) {
            const bool fails = size > 3 && rank == ranks - 1 && (!is_oracle || ranks == 1) &&
                               place.update == 2 && place.micro_batch == 5 - size;
            if (fails && !in_backward) run_out_of_memory();
            if (fails) {
              batch.data.requires_grad_().register_hook([](const auto&) { run_out_of_memory(); });
            }
            return inner(batch, place);
          };
          return problem;
        };
        EXPECT_TRUE(trains_like_one_process({.make_problem = make_problem}));
      };
      EXPECT_EQ(accelerator->find_executable_batch_size(train, 5), 3);
    }
  }
}

TEST_F(BatchSizeSearch, StopsAllRanksAtAnyOtherError) {
  int attempts = 0;
  try {
    accelerator->find_executable_batch_size([&](int64_t) {
      ++attempts;
      if (rank == 0) throw std::runtime_error("no such file");
      if (rank == 1) run_out_of_memory();
      accelerator->wait_for_everyone();
    });
    ADD_FAILURE() << "nothing was thrown";
  } catch (const std::exception& error) {
    EXPECT_TRUE(contains(error.what(), {"no such file"}));
  }
  EXPECT_EQ(attempts, 1);
}

TEST_F(BatchSizeSearch, SaysWhenNothingFits) {
  const auto never_fits = [&](int64_t) {
    if (rank == 0) run_out_of_memory();
  };
  EXPECT_TRUE(refuses([&] { accelerator->find_executable_batch_size(never_fits, 12); },
                      {"every size from 12 down to 1"}));
  EXPECT_TRUE(
      refuses([&] { accelerator->find_executable_batch_size(never_fits, 0); }, {"size of 0"}));
}

}  // namespace
}  // namespace accel::tests
