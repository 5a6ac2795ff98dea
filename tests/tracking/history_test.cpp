// What a run's files hold after loads, failures and several writers.
#include <future>
#include <thread>

#include "tracking/event_file.hpp"
#include "tracking/tracked_job.hpp"
#include "tracking/tracker_thread.hpp"

namespace accel::tests {
namespace {

class RunHistory : public TrackedJobTest {
 protected:
  [[nodiscard]] std::filesystem::path folder() const { return temp_dir() / "logs/demo/run"; }
  [[nodiscard]] auto lines() const { return json_lines_in(folder() / "metrics.jsonl"); }

  [[nodiscard]] Curve in_jsonl(const std::string& name, const char* file = "metrics.jsonl") const {
    Curve curve;
    for (auto& line : json_lines_in(folder() / file)) {
      if (line["values"].contains(name)) curve.emplace_back(line["step"], line["values"][name]);
    }
    std::ranges::sort(curve);
    return curve;
  }

  // By the rules of TensorBoard's Python reader. viewers_test.cpp asks the real ones.
  [[nodiscard]] Curve in_events(const std::string& name) const {
    Curve curve;
    int starts = 0;
    const auto take = [&](std::string_view event) {
      const auto fields = detail::proto_fields(event);
      const auto step = static_cast<int64_t>(fields.at(1).integer);
      if (fields.at(2).number == 7 && ++starts > 1)
        std::erase_if(curve, [&](const auto& point) { return point.first >= step; });
      if (fields[2].number != 5) return;
      for (const auto& value : detail::proto_fields(fields[2].bytes)) {
        const auto parts = detail::proto_fields(value.bytes);
        if (parts.at(0).bytes != name) continue;
        curve.emplace_back(step, std::bit_cast<float>(static_cast<uint32_t>(parts.at(1).integer)));
      }
    };
    for (const auto& file :
         std::set<std::filesystem::path>(std::filesystem::directory_iterator(folder()), {})) {
      if (file.extension() == ".accel") detail::read_records(file, take);
    }
    return curve;
  }

  void expect_curve(const std::string& name, const Curve& expected) const {
    EXPECT_EQ(in_jsonl(name), expected) << name;
    EXPECT_EQ(in_events(name), expected) << name;
  }

  [[nodiscard]] std::vector<std::string> endings() const {
    std::vector<std::string> found;
    for (auto& line : lines()) {
      if (line["type"] == "end") found.push_back(line["status"]);
    }
    return found;
  }
};

TEST_F(RunHistory, EvaluatingAnOldCheckpointLeavesTheCurvesWhole) {
  {
    const auto training = job();
    train(*training, 1, 8);
    training->log({{"accuracy", 1}}, 5);
    training->log({{"accuracy", 2}}, 8);
  }
  job({})->load_state(at_step_5());
  {
    const auto evaluation = job({});
    evaluation->load_state(at_step_5());
    evaluation->log({{"accuracy", 3}, {"test", 4}});
    evaluation->log({{"accuracy", 5}}, 2);
  }
  expect_curve("loss", rising_curve(1, 8));
  expect_curve("accuracy", {{2, 5}, {5, 3}, {8, 2}});
  expect_curve("test", {{5, 4}});
  for (auto& line : lines()) EXPECT_TRUE(line["resumed_after"].is_null());
}

TEST_F(RunHistory, TrainingOnFromACheckpointReplacesTheLaterSteps) {
  train(*job(), 1, 9);
  std::filesystem::permissions(folder() / "metrics.jsonl", std::filesystem::perms(0600));
  {
    const auto resumed = job({});
    resumed->load_state(at_step_5());
    resumed->log({{"test", 4}});
    train(*resumed, 6, 7, 100);
  }
  expect_curve("loss", rising_curve(6, 7, 100, rising_curve(1, 5)));
  expect_curve("test", {{5, 4}});
  EXPECT_EQ(in_jsonl("loss", "superseded.jsonl"), rising_curve(6, 9));
  EXPECT_EQ(status(folder() / "metrics.jsonl").permissions(), std::filesystem::perms(0600));
}

TEST_F(RunHistory, ARollBackInOneProcessHasEachStepOnceOnEveryAxis) {
  {
    const auto accelerator = job();
    train(*accelerator, 1, 8);
    accelerator->log({{"by epoch", 1}}, 2);
    accelerator->load_state(at_step_5());
    train(*accelerator, 6, 8, 100);
    accelerator->log({{"by epoch", 7}}, 2);
  }
  expect_curve("loss", rising_curve(6, 8, 100, rising_curve(1, 5)));
  expect_curve("by epoch", {{2, 7}});
  EXPECT_EQ(endings(), std::vector<std::string>{"finished"});
}

TEST_F(RunHistory, ALogOfVersion1IsContinuedWholeAndStillWrittenAlike) {
  const std::filesystem::path fixture = PROJECT_FOLDER "/tests/tracking/fixtures/v1_metrics.jsonl";
  config = {{"lr", 0.5}, {"model", "mlp"}};
  {
    const auto accelerator = job({.run_name = "old"});
    accelerator->log({{"loss", 1.0 / 3}}, 3);
    accelerator->log({{"lost", std::nan("")},
                      {"text", "größer"},
                      {"input", Image{at::zeros({1, 1})}},
                      {"spread", Histogram{at::ones({3})}}},
                     3);
    accelerator->save_state();
  }
  const auto path = temp_dir() / "logs/demo/old/metrics.jsonl";
  auto old = json_lines_in(fixture);
  for (auto& line : old) {
    if (line.is_object()) line.erase("time");
  }
  for (auto& line : json_lines_in(path)) {
    line.erase("time");
    EXPECT_GT(std::ranges::count(old, line), 0) << line;
  }

  copy_file(fixture, path, std::filesystem::copy_options::overwrite_existing);
  {
    const auto resumed = job({});
    ASSERT_TRUE(resumed->resume());
    resumed->log({{"loss", 0.25}}, 4);
  }
  EXPECT_TRUE(read_file(path).starts_with(read_file(fixture)));
  EXPECT_EQ(json_lines_in(path).size(), old.size() + 3);
}

TEST_F(RunHistory, ProcessesAndThreadsThatShareARunLoseNoRecord) {
  const auto write_as = [&](const std::string& writer) {
    return start_process([&] {
      const auto accelerator = job();
      const auto log = [&](const std::string& name) {
        for (int step = 1; step <= 100; ++step) {
          accelerator->log({{name, step}}, step);
          if (step % 20 == 0) accelerator->log({{"image", Image{at::ones({1, 1})}}}, step);
        }
      };
      const std::jthread second(log, writer + "2");
      log(writer + "1");
      return 0;
    });
  };
  for (const pid_t child : {write_as("a"), write_as("b")}) EXPECT_EQ(exit_code(child), 0);
  for (const char* name : {"a1", "a2", "b1", "b2"}) expect_curve(name, rising_curve(1, 100));
  std::set<std::string> images;
  for (auto& line : lines()) {
    if (line["values"].contains("image")) images.insert(line["values"]["image"]["image"]);
  }
  EXPECT_EQ(images.size(), 20U);
}

TEST_F(RunHistory, ARecordFollowsTheTornLineOfAnotherWriter) {
  const auto accelerator = job();
  train(*accelerator, 1, 5);
  std::ofstream(folder() / "metrics.jsonl", std::ios::app) << R"({"type":"lo)";
  accelerator->end_training();
  EXPECT_EQ(in_jsonl("loss"), rising_curve(1, 5));
}

TEST_F(RunHistory, ARecordMayHaveVeryManyValues) {
  LogValues values;
  for (int index = 0; index < 100'000; ++index) values.emplace(std::to_string(index), index);
  log_with = {LoggerType::JSONL};
  job()->log(values);
  EXPECT_EQ(lines().at(1)["values"].size(), values.size());
}

TEST_F(RunHistory, ATrackerIsWaitedForUntilItIsStuck) {
  struct Slow : Tracker {
    void log(const LogRecord& record) override {
      if (record.step < 0) released.wait();
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      ++records;
    }
    std::shared_future<void> released;
    std::atomic<int> records = 0;
  };
  std::promise<void> release;
  const auto slow = std::make_shared<Slow>();
  slow->released = release.get_future();
  detail::TrackerThread thread("slow", slow, std::chrono::seconds(1));
  for (int step = 0; step < 150; ++step) thread.post(LogRecord{.step = step});
  thread.wake();
  EXPECT_TRUE(thread.wait());
  EXPECT_EQ(slow->records, 150);
  thread.post(LogRecord{.step = -1});
  thread.wake();
  EXPECT_TRUE(contains(errors_of([&] { EXPECT_FALSE(thread.wait()); }), {"stuck for 1 s"}));
  release.set_value();
}

TEST_F(RunHistory, HoweverAnExceptionEndsTheProgramTheRunHasFailed) {
  using Job = std::unique_ptr<Accelerator>;
  const auto ending_of = [&](const std::function<int(Job&)>& end) {
    remove_all(folder());
    const int code = exit_code(start_process([&] {
      Job accelerator = job();
      train(*accelerator, 1, 2);
      return end(accelerator);
    }));
    expect_curve("loss", rising_curve(1, 2));
    return fmt::format("{} {}", code != 0 ? "error" : "0", nlohmann::json(endings()).dump());
  };
  const auto caught = [](const std::function<int(Job&)>& handler) {
    return [handler](Job& accelerator) {
      try {
        throw Error("diverged");
      } catch (const Error&) {
        return handler(accelerator);
      }
    };
  };
  const auto uncaught = [](Job&) {
    std::thread([] { throw Error("diverged, as this test intends"); }).join();
    return 0;
  };
  const auto end_training = [](int code) {
    return [code](Job& accelerator) {
      accelerator->end_training();
      return code;
    };
  };
  EXPECT_EQ(ending_of(uncaught), R"(error ["failed"])");
  EXPECT_EQ(ending_of(caught([](Job&) { return 1; })), R"(error ["failed"])");
  EXPECT_EQ(ending_of(caught([](Job&) -> int { std::exit(1); })), R"(error ["failed"])");
  EXPECT_EQ(ending_of(caught(end_training(0))), R"(0 ["failed"])");
  EXPECT_EQ(ending_of(caught([](Job&) { return 0; })), R"(0 ["finished"])");
  EXPECT_EQ(ending_of([](Job&) -> int { std::exit(0); }), R"(0 ["finished"])");
  EXPECT_EQ(ending_of(end_training(1)), R"(error ["finished"])");
}

TEST_F(RunHistory, PrintsToAClosedStandardOutputReachNoLog) {
  const pid_t child = start_process([&] {
    const auto accelerator = job();
    ::close(STDOUT_FILENO);
    train(*accelerator, 1, 5);
    accelerator->print("stray");
    train(*accelerator, 6, 8);
    return 0;
  });
  EXPECT_EQ(exit_code(child), 0);
  expect_curve("loss", rising_curve(1, 8));
}

TEST_F(RunHistory, LongNamesInAnyScriptGetFoldersOfTheirOwn) {
  project.clear();
  for (int count = 0; count < 200; ++count) project += "训练";
  const auto errors = errors_of([&] {
    for (const char* last : {"甲", "乙"})
      job({.run_name = project + last})->log({{project, Image{at::ones({1, 1})}}});
  });
  EXPECT_EQ(errors, "");
  std::set<std::string> names;
  for (const auto& file : std::filesystem::recursive_directory_iterator(temp_dir() / "logs")) {
    if (file.path().filename() != "metrics.jsonl") continue;
    auto all = json_lines_in(file);
    names.insert(all.at(0)["run"]);
    const std::string image = all.at(1)["values"][project]["image"];
    EXPECT_TRUE(exists(file.path().parent_path() / image));
  }
  EXPECT_EQ(names, (std::set{project + "甲", project + "乙"}));
}

TEST_F(RunHistory, HyperparametersKeepTheirType) {
  config = {{"on", true}, {"seed", ~uint64_t{0}}, {"lr", 0.1F}, {"count", at::tensor(int64_t{3})}};
  job();
  EXPECT_EQ(lines().at(0)["config"].dump(),
            R"({"count":3,"lr":0.1,"on":true,"seed":18446744073709551615})");
}

}  // namespace
}  // namespace accel::tests
