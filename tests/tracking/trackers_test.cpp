#include <fstream>
#include <future>
#include <nlohmann/json.hpp>

#include "support/checks.hpp"

namespace accel::tests {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

struct Recorder : Tracker {
  void start(const TrackerRun& run) override { runs.push_back(run); }
  void log(const LogRecord& record) override {
    if (on_log) on_log();
    records.push_back(record);
  }
  void finish(RunStatus status) override { endings.push_back(status); }

  std::function<void()> on_log;
  std::vector<TrackerRun> runs;
  std::vector<LogRecord> records;
  std::vector<RunStatus> endings;
};

class Tracking : public RankTest {
 protected:
  Tracking() : project(accelerator->broadcast_object(folder_.path().string())) { start(); }
  ~Tracking() override { accelerator.reset(); }
  void TearDown() override { accelerator->wait_for_everyone(); }

  void start(std::vector<LoggerType> log_with = {LoggerType::JSONL}) {
    restart({.project_dir = project, .log_with = std::move(log_with)});
  }

  // Of all runs, which must be one.
  std::vector<json> lines() {
    accelerator->wait_for_everyone();
    std::vector<fs::path> runs(fs::directory_iterator(project / "logs/demo"), {});
    EXPECT_EQ(runs.size(), 1U);
    run_folder = runs.at(0);
    std::vector<json> parsed;
    std::ifstream file(run_folder / "metrics.jsonl");
    for (std::string line; std::getline(file, line);)
      parsed.push_back(json::parse(line, nullptr, false));
    return parsed;
  }

  void close_window() { accelerator->backward(at::ones({}).requires_grad_()); }

 private:
  detail::TemporaryFolder folder_;

 protected:
  fs::path project;
  fs::path run_folder;
};

TEST_F(Tracking, JsonLinesHoldEveryKindOfValueFromTheMainProcessOnly) {
  accelerator->init_trackers("demo", {{"lr", 0.5}, {"name", "a \"b\"\n\xff"}});
  const auto values = at::tensor({0.0, 0.1, 3.0, std::nan("")});
  accelerator->log({{"rank", rank},
                    {"loss", at::full({1}, 0.25).requires_grad_()},
                    {"lost", -std::numeric_limits<double>::infinity()},
                    {"text", "hi"},
                    {"../up", Image{at::rand({3, 4, 5})}},
                    {"spread", Histogram{values}}},
                   7);
  values.zero_();
  accelerator->end_training();

  const auto all = lines();
  ASSERT_EQ(all.size(), 3U);
  EXPECT_EQ(all[0]["version"], 1);
  EXPECT_EQ(all[0]["config"], json({{"lr", 0.5}, {"name", "a \"b\"\n\uFFFD"}}));
  EXPECT_EQ(all[1]["step"], 7);
  const json& logged = all[1]["values"];
  EXPECT_EQ(logged["rank"], 0);
  EXPECT_EQ(logged["loss"], 0.25);
  EXPECT_EQ(logged["lost"], "-Infinity");
  EXPECT_EQ(logged["text"], "hi");
  EXPECT_EQ(logged["spread"]["max"], 3);
  EXPECT_EQ(logged["spread"]["counts"].back(), 1);
  EXPECT_EQ(logged["../up"]["image"], "images/=2E.=2Fup/7.png");
  EXPECT_TRUE(read_file(run_folder / "images/=2E.=2Fup/7.png").starts_with("\x89PNG"));
  EXPECT_EQ(all[2]["status"], "finished");
}

TEST_F(Tracking, AResumedRunKeepsItsNameAndStepsEvenAfterATornLine) {
  accelerator->init_trackers("demo");
  for (int step = 1; step <= 3; ++step) {
    close_window();
    accelerator->log({{"loss", step}});
    if (step != 2) continue;
    accelerator->save_state();
    EXPECT_EQ(lines().back()["step"], 2) << "a kill after the save would leave a gap";
    accelerator->wait_for_everyone();
  }
  start();
  if (rank == 0) std::ofstream(run_folder / "metrics.jsonl", std::ios::app) << R"({"type":"lo)";

  accelerator->init_trackers("demo");
  ASSERT_TRUE(accelerator->resume());
  close_window();
  accelerator->log({{"loss", 30}});
  accelerator->end_training();
  const auto all = lines();
  ASSERT_EQ(all.size(), 8U);
  EXPECT_EQ(all[5]["resumed_after"], 2);
  EXPECT_EQ(all[6]["step"], 3);
  EXPECT_EQ(all[6]["values"]["loss"], 30);
}

TEST_F(Tracking, OnlyTrainingTellsATrackerThatLaterStepsAreVoid) {
  const auto own = std::make_shared<Recorder>();
  accelerator->init_trackers("demo", {}, {.trackers = {own}});
  close_window();
  const auto checkpoint = accelerator->save_state();
  accelerator->log({{"loss", 1}});
  accelerator->load_state(checkpoint);
  accelerator->log({{"accuracy", 1}});
  close_window();
  accelerator->log({{"loss", 2}});
  accelerator->end_training();
  if (rank > 0) return;
  ASSERT_EQ(own->runs.size(), 3U);
  EXPECT_EQ(own->endings.size(), 3U);
  EXPECT_FALSE(own->runs[0].from_checkpoint);
  EXPECT_TRUE(own->runs[1].from_checkpoint);
  EXPECT_EQ(own->runs[1].resumed_after, std::nullopt);
  EXPECT_EQ(own->runs[2].resumed_after, 1);
  EXPECT_EQ(own->runs[2].run_name, own->runs[0].run_name);
}

TEST_F(Tracking, AFreshRunLeavesTheEarlierOneAlone) {
  const auto own = std::make_shared<Recorder>();
  for (int run = 0; run < 2; ++run) {
    accelerator->init_trackers("demo", {}, {.trackers = {own}});
    accelerator->log({{"loss", 1}});
    accelerator->end_training();
  }
  ASSERT_EQ(own->runs.size(), rank == 0 ? 2U : 0U);
  if (rank > 0) return;
  EXPECT_NE(own->runs[0].run_name, own->runs[1].run_name);
  EXPECT_FALSE(own->runs[1].resumed_after);
}

TEST_F(Tracking, ATrackerThatBlocksOrThrowsDoesNotReachTraining) {
  const auto blocked = std::make_shared<Recorder>();
  const auto broken = std::make_shared<Recorder>();
  std::promise<void> release;
  blocked->on_log = [released = release.get_future().share()] { released.wait(); };
  broken->on_log = [] { throw std::runtime_error("out of ink"); };
  const auto errors = errors_of([&] {
    accelerator->init_trackers("demo", {}, {.trackers = {blocked, broken}});
    for (int step = 0; step < 100; ++step) accelerator->log({{"loss", step}}, step);
    accelerator->save_state();
    release.set_value();
    accelerator->end_training();
  });
  EXPECT_EQ(lines().size(), 102U);
  if (rank > 0) return;
  EXPECT_EQ(blocked->records.size(), 100U);
  EXPECT_TRUE(contains(errors, {"Recorder tracker lost a record: out of ink"}));
  EXPECT_EQ(std::ranges::count(errors, '\n'), 1);
}

TEST_F(Tracking, AnExceptionMarksTheRunAsFailed) {
  const auto own = std::make_shared<Recorder>();
  const auto crash = [&] {
    const auto last = std::move(accelerator);
    last->init_trackers("demo", {}, {.trackers = {own}});
    throw Error("diverged");
  };
  EXPECT_TRUE(refuses(crash, {"diverged"}));
  EXPECT_EQ(own->endings, std::vector(rank == 0 ? 1 : 0, RunStatus::Failed));
  start();
}

TEST_F(Tracking, MistakesAreNamed) {
  EXPECT_TRUE(refuses([&] { accelerator->log({{"loss", 1}}); }, {"init_trackers() first"}));
  EXPECT_TRUE(refuses([&] { accelerator->init_trackers(""); }, {"project_name"}));
  EXPECT_TRUE(refuses([&] { accelerator->init_trackers("demo", {{"x", Histogram{}}}); },
                      {"hyperparameter x"}));
  accelerator->init_trackers("demo");
  EXPECT_TRUE(refuses([&] { accelerator->init_trackers("demo"); }, {"twice"}));
  EXPECT_TRUE(refuses([&] { accelerator->log({{"loss", at::ones({2})}}); }, {"float32[2]"}));
  restart({.logging_dir = "/proc/none"});
  if (rank > 0) return;
  EXPECT_TRUE(refuses([&] { accelerator->init_trackers("demo"); }, {"cannot write to /proc/none"}));
}

TEST_F(Tracking, ImagesKeepTheirChannelsUpToTheLargestSize) {
  accelerator->init_trackers("demo");
  accelerator->log(
      {{"gray", Image{at::rand({1, 1'000'000})}}, {"rgba", Image{at::rand({4, 9, 2})}}});
  if (rank == 0) {
    EXPECT_TRUE(refuses([&] { accelerator->log({{"wide", Image{at::ones({1, 1'000'001})}}}); },
                        {"wide", "limit"}));
  }
  accelerator->end_training();
  ASSERT_EQ(lines().size(), 3U);
  constexpr size_t color_type_offset = 25;
  EXPECT_EQ(read_file(run_folder / "images/gray/0.png").at(color_type_offset), 0);
  EXPECT_EQ(read_file(run_folder / "images/rgba/0.png").at(color_type_offset), 6);
}

TEST_F(Tracking, AnImageMustHaveItsChannelsFirst) {
  accelerator->init_trackers("demo");
  if (rank > 0) return;
  EXPECT_TRUE(refuses([&] { accelerator->log({{"cat", Image{at::ones({8, 8, 3})}}}); },
                      {"cat is float32[8, 8, 3]"}));
}

}  // namespace
}  // namespace accel::tests
