#include <nlohmann/json.hpp>
#include <thread>

#include "support/checks.hpp"

namespace accel::tests {
namespace {

using namespace std::chrono_literals;

struct SleepyData {
  [[nodiscard]] at::Tensor get(size_t /*index*/) const {
    std::this_thread::sleep_for(delay);
    return at::ones({4});
  }
  [[nodiscard]] static size_t size() { return 24; }

  std::chrono::milliseconds delay;
};

class Profile : public RankTest {
 protected:
  // Ends with `after`, while all is still prepared.
  void train(std::chrono::milliseconds delay, const std::function<void()>& after = [] {}) {
    const torch::nn::Linear net(4, 4);
    torch::optim::SGD sgd(net->parameters(), 0.1);
    auto [model, optimizer, loader] =
        accelerator->prepare(net, sgd, DataLoader(SleepyData{delay}, {}));
    for (const auto& batch : loader) {
      accelerator->backward(model(batch).sum());
      optimizer.step();
      optimizer.zero_grad();
    }
    after();
  }

  detail::TemporaryFolder folder;
};

TEST_F(Profile, EachRankWritesATraceWithItsOperationsAndCollectivesOnAllThreads) {
  restart({.overlap_communication = true, .logging_dir = folder.path()});
  const auto errors = errors_of([&] {
    const auto scope = accelerator->profile({.record_shapes = true});
    EXPECT_TRUE(refuses([&] { static_cast<void>(accelerator->profile()); }, {"is running"}));
    train(0ms);
  });
  EXPECT_EQ(errors, "");
  const auto trace =
      nlohmann::json::parse(read_file(folder.path() / fmt::format("profile_{}.json", rank)));
  std::map<std::string, std::set<int64_t>> threads;
  for (const auto& event : trace.at("traceEvents")) {
    if (event["ph"] == "X" && event["tid"].is_number())
      threads[event["name"]].insert(event["tid"].get<int64_t>());
    if (event["name"] != "aten::addmm") continue;
    EXPECT_EQ(event["args"]["Input Dims"][1], nlohmann::json({1, 4}));
  }
  for (const char* name : {"aten::addmm", "accel::DataLoader", "accel::optimizer.step"})
    EXPECT_TRUE(threads.contains(name)) << name;
  EXPECT_EQ(threads["accel::all_reduce"].size(), ranks > 1 ? 2U : 0U);
}

TEST_F(Profile, ASecondTraceLeavesTheFirstAlone) {
  for (const auto& operation : {&at::sin, &at::cos}) {
    const auto scope = accelerator->profile({.output_trace_dir = folder.path()});
    operation(at::ones({1}));
  }
  const auto trace = [&](const char* ending) {
    return read_file(folder.path() / fmt::format("profile_{}{}.json", rank, ending));
  };
  EXPECT_TRUE(contains(trace(""), {"aten::sin"}));
  EXPECT_TRUE(contains(trace("_2"), {"aten::cos"}));
}

TEST_F(Profile, AFolderThatCannotBeWrittenIsRefusedAtOnce) {
  EXPECT_TRUE(
      refuses([&] { static_cast<void>(accelerator->profile({.output_trace_dir = "/proc/none"})); },
              {"cannot write to /proc/none"}));
}

TEST_F(Profile, TheSummaryFindsTheSlowRankAndWhereItsTimeGoes) {
  StepSummary summary;
  train(rank == ranks - 1 ? 50ms : 0ms, [&] { summary = accelerator->step_summary(); });
  EXPECT_EQ(summary.steps, 24 / ranks);
  ASSERT_EQ(std::ssize(summary.ranks), ranks);
  const StepTimes& slow = summary.ranks.back();
  EXPECT_GE(slow.data, 0.05);
  EXPECT_GT(slow.compute, 0);
  EXPECT_GT(slow.optimizer, 0);
  EXPECT_EQ(slow.checkpoints, 0);
  EXPECT_EQ(summary.straggler, ranks > 1 ? std::optional(ranks - 1) : std::nullopt);
  EXPECT_EQ(summary.ranks[0].communication > summary.ranks[0].data, ranks > 1);
  EXPECT_EQ(c10::str(summary).ends_with("straggler"), ranks > 1);
  EXPECT_EQ(accelerator->step_summary().steps, 0);
}

TEST_F(Profile, ALoggerSpeaksOnTheRanksAndAtTheLevelThatItIsTold) {
  restart({.log_level = LogLevel::Warning});
  const auto errors = errors_of([&] {
    Logger("a").info("hidden");
    Logger("b").warning("main", 1);
    Logger("c", {.log_level = LogLevel::Debug, .main_process_only = false}).debug("each");
    Logger("d", {.in_order = true}).error("turn", rank);
  });
  const auto label = [&](int of) { return ranks > 1 ? fmt::format(" (rank {})", of) : ""; };
  EXPECT_TRUE(contains(errors, {fmt::format(" DEBUG c{}: each\n", label(rank))}));
  EXPECT_EQ(std::ranges::count(errors, '\n'), rank == 0 ? 2 + ranks : 1) << errors;
  if (rank > 0) return;
  EXPECT_TRUE(contains(errors, {fmt::format(" WARNING b{}: main 1\n", label(0))}));
  EXPECT_TRUE(errors.ends_with(fmt::format(" ERROR d{}: turn {}\n", label(ranks - 1), ranks - 1)));
}

}  // namespace
}  // namespace accel::tests
