// Whole jobs that go wrong. Several run at once, since they mostly wait.
#include <future>
#include <regex>

#include "base/text.hpp"
#include "base/waiting.hpp"
#include "cli/failure_mark.hpp"
#include "support/hosts.hpp"

namespace accel::tests {
namespace {

using Clock = std::chrono::steady_clock;

struct Outcome : testing::RunResult {
  std::filesystem::path folder;
  /// From the fault to the end of the launcher.
  double seconds = 0;

  /// Without LibTorch's own warnings, and the one that mpirun prints at the start if its ssh is
  /// quicker than itself.
  [[nodiscard]] std::string first_error() const {
    for (const std::string& line : detail::split(errors, '\n')) {
      const bool is_from_mpirun = line.find("plm:ssh: Warning: setpgid") != std::string::npos;
      if (!line.starts_with("[W") && !is_from_mpirun) return line;
    }
    return {};
  }
  [[nodiscard]] std::string value_of(const std::string& name) const {
    std::smatch found;
    std::regex_search(output, found, std::regex(name + "=(\\d+)"));
    return found[1];
  }
};

AssertionResult left_no_process(const std::filesystem::path& folder) {
  std::istringstream ids(read_file(folder / "processes"));
  for (std::string id; ids >> id;) {
    const auto ended = [&] { return read_file("/proc/" + id + "/cmdline").empty(); };
    if (!detail::poll_until(ended, detail::Seconds(5))) {
      return ::testing::AssertionFailure() << "process " << id << " lives on";
    }
  }
  return ::testing::AssertionSuccess();
}

AssertionResult failed_in_time(const Outcome& outcome, double seconds, Fragments first_line) {
  if (outcome.exit_code == 0 || outcome.seconds > seconds) {
    return ::testing::AssertionFailure()
           << "exit code " << outcome.exit_code << " after " << outcome.seconds << " s:\n"
           << outcome.errors;
  }
  std::cout << fmt::format("{}: {:.1f} s\n", outcome.folder.filename().string(), outcome.seconds);
  auto result = contains(outcome.first_error(), first_line);
  return result ? left_no_process(outcome.folder) : result << "\nof:\n" << outcome.errors;
}

enum class JobWay : std::uint8_t { Plain, Sharded, InAStore, ShardedOverMpi };

class Failures : public CommandTest {
 protected:
  /// Runs a shell script in a folder of its own, under RUN_SLOW once in each way. In it,
  /// `job FLAGS UPDATES FAULT` replaces the shell by a launcher of two ranks.
  std::future<std::vector<Outcome>> start(JobWay way, const std::string& script) {
    auto running = std::async(std::launch::async, [=, this] { return in_ways(way, script); });
    if (detail::runs_slow_tests()) running.wait();
    return running;
  }

  std::vector<Outcome> in_ways(JobWay way, const std::string& script, size_t slow_ways = 4) {
    constexpr std::array ways{std::pair("NO_SHARD", "auto"), std::pair("FULL_SHARD", "auto"),
                              std::pair("NO_SHARD", "store"), std::pair("FULL_SHARD", "mpi")};
    const auto run_way = [&](const char* strategy, std::string transport) {
      if (transport == "mpi" && !is_mpi_available()) transport = "store";
      const auto folder = temp_dir() / fmt::format("{}-{}-{}", runs_++, strategy, transport);
      create_directory(folder);
      const std::string define = fmt::format(
          R"(job() {{ exec "$ACCEL" launch --no_default_config --num_processes 2 --sharding_strategy {} )"
          R"(--transport {} "${{@:1:$#-2}}" "$PROGRAM" "${{@: -2}}"; }}; export -f job; )",
          strategy, transport);
      Outcome outcome{
          testing::run({"bash", "-c", define + script},
                       {.timeout = std::chrono::minutes(5),
                        .environment = {{"ACCEL", command_path()}, {"PROGRAM", FAILING_PROGRAM}},
                        .directory = folder}),
          folder};
      const auto fault = detail::parse_integer(read_file(folder / "fault_time")).value_or(0);
      outcome.seconds =
          detail::Seconds(Clock::now().time_since_epoch() - Clock::duration(fault)).count();
      return outcome;
    };
    std::vector<std::future<Outcome>> running;
    const auto chosen = detail::runs_slow_tests()
                            ? std::span(ways).first(slow_ways)
                            : std::span(ways).subspan(static_cast<size_t>(way), 1);
    running.reserve(chosen.size());
    for (const auto& [strategy, transport] : chosen) {
      running.push_back(std::async(std::launch::async, run_way, strategy, transport));
    }
    std::vector<Outcome> outcomes;
    outcomes.reserve(running.size());
    for (auto& outcome : running) outcomes.push_back(outcome.get());
    return outcomes;
  }

 private:
  std::atomic<int> runs_ = 0;
};

TEST_F(Failures, OfRanksThatDisagreeShowEachCallAndLineOnceEvenIfNothingCatchesThem) {
  auto sharded = start(JobWay::Sharded, "job 9 uncaught");
  for (const auto& outcomes : {in_ways(JobWay::InAStore, "job 9 uncaught"), sharded.get()}) {
    for (const Outcome& outcome : outcomes) {
      EXPECT_TRUE(failed_in_time(outcome, 10, {"does not match across ranks"}));
      EXPECT_TRUE(contains(outcome.errors, {"rank 0: the next batch of a DataLoader",
                                            "trainer.cpp:", "rank 1: gather(), float32[3] at ",
                                            "program.cpp:", "exited with code 1"}));
      EXPECT_EQ(outcome.errors.find("does not match"), outcome.errors.rfind("does not match"));
    }
  }
}

TEST_F(Failures, ByAnExceptionOrAKillPutTheCauseFirst) {
  auto thrown = start(JobWay::ShardedOverMpi, "job 9 throw");
  auto killed = start(JobWay::InAStore, "job 9 kill");
  for (const Outcome& outcome : in_ways(JobWay::Plain, "ulimit -c 0; job 9 terminate")) {
    EXPECT_TRUE(failed_in_time(outcome, 10, {"terminate called"}));
    EXPECT_TRUE(contains(outcome.errors, {"the planted cause", "accel: rank 1 on "}));
    EXPECT_FALSE(contains(outcome.errors, {"Process received signal"}));
  }
  for (const Outcome& outcome : thrown.get()) {
    EXPECT_TRUE(failed_in_time(outcome, 10, {"the planted cause"}));
    EXPECT_TRUE(contains(outcome.errors, {"rank 1"}));
  }
  for (const Outcome& outcome : killed.get()) {
    EXPECT_TRUE(failed_in_time(outcome, 10, {"rank 1", "signal 9"}));
  }
}

TEST_F(Failures, OfARankThatJustEndsNameIt) {
  auto absent = start(JobWay::Plain, "job 9 absent");
  auto returned = start(JobWay::InAStore, "job 9 return");
  for (const auto& outcomes : {in_ways(JobWay::Sharded, "job 9 exit"), returned.get()}) {
    for (const Outcome& outcome : outcomes) {
      EXPECT_TRUE(failed_in_time(outcome, 10, {"rank 1 left the job", "while this rank waits"}));
      EXPECT_TRUE(contains(outcome.errors, {"rank 1: last did ", "optimizer.step() at "}));
      EXPECT_TRUE(contains(outcome.output, {"caught RankLost"}));
    }
  }
  for (const Outcome& outcome : absent.get()) {
    EXPECT_TRUE(failed_in_time(outcome, 10, {"rank 1", "before it created an Accelerator"}));
  }
}

TEST_F(Failures, IncludeARankThatHangsButNotOneThatIsSlowOrForks) {
  auto slow = start(JobWay::InAStore, "job 4 slow");
  for (const Outcome& outcome :
       in_ways(JobWay::Plain, "job --num_processes 3 --timeout 6 9 hang")) {
    EXPECT_TRUE(failed_in_time(outcome, 6 + 10, {"waited 6 s for rank 2 in "}));
    EXPECT_TRUE(
        contains(outcome.errors, {"rank 2: last did ", "optimizer.step() at ", ": waiting in "}));
    EXPECT_TRUE(contains(outcome.output, {"caught RankLost"}));
    EXPECT_GT(outcome.seconds, 5);
  }
  for (const auto& outcomes : {in_ways(JobWay::Plain, "job 4 fork"), slow.get()}) {
    for (const Outcome& outcome : outcomes) EXPECT_TRUE(succeeded(outcome));
  }
}

TEST_F(Failures, ASignalToARankOrTheLauncherSavesAndTheRunGoesOnExactly) {
  const auto outcomes = in_ways(JobWay::Sharded, R"sh(
      stop_by() {
        : > log; (job 99999 stoppable) >> log & launcher=$!
        until [ $(grep -c update= log) -ge 2 ]; do sleep 0.01; done
        kill -$1 $launcher; wait $launcher
      }
      set -e; (job 9 sigterm) | grep saved=
      stop_by TERM; stop_by USR1
      last=$(($(sed -n s/saved=//p log) + 2))
      (job $last none) | sed s/digest/resumed/ > resumed &
      (job --project_dir other $last none) | grep digest=
      wait $!; cat resumed)sh");
  for (const Outcome& outcome : outcomes) {
    ASSERT_TRUE(succeeded(outcome));
    EXPECT_EQ(outcome.value_of("saved"), "3");
    EXPECT_GE(std::stoi(outcome.value_of("start")), 5);
    EXPECT_EQ(outcome.value_of("resumed"), outcome.value_of("digest"));
  }
}

TEST_F(Failures, AreRestartedAsOftenAsAskedButNotAfterASignal) {
  for (const char* transport : {"auto", "store"}) {
    const auto launch = [&](const char* script) {
      return accel({"launch", "--num_processes", "2", "--transport", transport, "--max_restarts",
                    "2", "sh", "-c", script});
    };
    const auto failing = launch("[ $RANK = 1 ] || sleep 600; echo $ACCEL_RESTART_COUNT; exit 3");
    EXPECT_EQ(std::tie(failing.exit_code, failing.output), std::make_tuple(3, "0\n1\n2\n"));
    EXPECT_TRUE(contains(failing.errors, {"restart 2 of 2"}));
    EXPECT_TRUE(succeeded(launch("[ $ACCEL_RESTART_COUNT = 1 ]")));
  }
  const auto stopped = run({"timeout", "--preserve-status", "1", command_path(), "launch",
                            "--max_restarts", "2", "sh", "-c", "echo started; sleep 600"});
  EXPECT_EQ(std::tie(stopped.exit_code, stopped.output), std::make_tuple(143, "started\n"));
}

// Each job gets a /dev/shm of its own, as small as Docker's.
class InAContainer : public Failures {
 protected:
  void SetUp() override {
    if (run({"unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", "/dev/shm"}).exit_code != 0) {
      GTEST_SKIP() << "needs the right to make mount namespaces";
    }
  }

  std::vector<Outcome> contained(JobWay way, const std::string& script) {
    return in_ways(way,
                   fmt::format(R"(mkdir tmp; TMPDIR=$PWD/tmp exec unshare --mount bash -ec '
        mount -t tmpfs -o size=64m tmpfs /dev/shm
        {}
        find /dev/shm tmp -mindepth 1 > left')",
                               script),
                   2);
  }
};

TEST_F(InAContainer, EightRanksTrainOnTheCoresThatThereAre) {
  for (const Outcome& outcome : contained(JobWay::Plain, "(job --num_processes 8 20 none)")) {
    EXPECT_TRUE(succeeded(outcome));
    EXPECT_TRUE(contains(outcome.output, {"update=20", "digest="}));
  }
}

TEST_F(InAContainer, RandomKillsChangeNothingAndLeaveNothing) {
  const int kills = detail::runs_slow_tests() ? 20 : 2;
  for (const Outcome& outcome : contained(JobWay::Sharded, fmt::format(R"(
        (job --project_dir other {1} none) | sed -n s/digest/undisturbed/p
        (KILLS={0} job --max_restarts {0} --total_limit 2 {1} random_kills))",
                                                                       kills, (kills * 8) + 45))) {
    ASSERT_TRUE(succeeded(outcome));
    EXPECT_TRUE(contains(outcome.errors, {fmt::format("restart {0} of {0}", kills)}));
    EXPECT_EQ(outcome.value_of("digest"), outcome.value_of("undisturbed"));
    int64_t saved = 0;
    for (const std::string& line : detail::split(outcome.output, '\n')) {
      if (line.starts_with("saved=")) saved = std::stoll(line.substr(6));
      if (line.starts_with("start=")) {
        EXPECT_GE(std::stoll(line.substr(6)), saved);
      }
    }
    EXPECT_TRUE(left_no_process(outcome.folder));
    EXPECT_EQ(read_file(outcome.folder / "left"), "");
    EXPECT_EQ(
        std::ranges::distance(std::filesystem::directory_iterator(outcome.folder / "checkpoints")),
        2);
  }
}

TEST(FailureMark, IsFoundAndRemovedWhereverTheTextIsCut) {
  const std::string token = detail::make_failure_token();
  const std::string foreign = detail::failure_mark("another job", 9);
  const std::string text = foreign + "half a line" + detail::failure_mark(token, 137) + "more\n" +
                           detail::failure_mark(token, 1) + "\x1e";
  for (size_t cut = 1; cut < text.size(); ++cut) {
    detail::FailureMarkReader reader(token);
    std::string shown = reader.pass(text.substr(0, cut));
    shown += reader.pass(text.substr(cut));
    EXPECT_EQ(shown + reader.pass({}), foreign + "half a linemore\n\x1e");
    EXPECT_EQ(reader.exit_code(), 137);
  }
}

class BetweenHosts : public TwoHostsTest {
 protected:
  /// Starts the job, runs `action` once it trains, and waits for each launcher.
  Outcome disturb(const std::string& start, const std::string& action) {
    Outcome outcome{with_two_launchers(fmt::format(R"(
        rm -f fault_time processes; {} > log
        until [ -s fault_time ]; do sleep 0.01; done
        touch disturbed; {}
        wait $first && exit 0; [ -z "$second" ] || ! wait $second || exit 0; exit 1)",
                                                   start, action),
                                       {FAILING_PROGRAM}),
                    temp_dir()};
    outcome.seconds = detail::Seconds(std::filesystem::file_time_type::clock::now() -
                                      last_write_time(temp_dir() / "disturbed"))
                          .count();
    return outcome;
  }
};

TEST_F(BetweenHosts, ACutLinkEndsAJobUnderMpiAtItsDeadline) {
  if (!is_mpi_available()) GTEST_SKIP() << "needs MPI";
  for (const std::string_view strategy : {"NO_SHARD", "FULL_SHARD"}) {
    if (strategy == "FULL_SHARD" && !detail::runs_slow_tests()) continue;
    const Outcome outcome = disturb(
        fmt::format(
            R"({{ "$0" launch --mpirun_hostfile hosts --timeout 5 --sharding_strategy {} "$1" 999999 none & first=$!; }})",
            strategy),
        "ip link set first down");
    EXPECT_TRUE(failed_in_time(outcome, 5 + 15, {"waited 5 s for ranks 2-3"}));
    EXPECT_TRUE(contains(outcome.errors, {"ranks 2-3: no answer; last seen in "}));
  }
}

TEST_F(BetweenHosts, BothLaunchersEndWhenTheLinkIsCutOrARankKilled) {
  const std::string start = R"(on_each --quiet --sharding_strategy FULL_SHARD "$1" 999999 )";
  for (const auto& [fault, action] :
       {std::pair("none", "ip link set first down"), std::pair("kill", ":")}) {
    // The test below kills a rank too.
    if (fault == std::string_view("kill") && !detail::runs_slow_tests()) continue;
    const Outcome outcome = disturb(start + fault, action);
    EXPECT_TRUE(failed_in_time(outcome, 10, {"accel"}));
    EXPECT_TRUE(contains(outcome.errors, {"rank 3 has died, or its host cannot be reached"}));
  }
}

TEST_F(BetweenHosts, EachLauncherRestartsItsOwnRanks) {
  const auto result = with_two_launchers(R"(
      on_each --max_restarts 1 sh -c 'exec "$0" 4 $([ $ACCEL_RESTART_COUNT = 0 ] && echo kill || echo none)' "$1"
      wait $first && wait $second)",
                                         {FAILING_PROGRAM});
  EXPECT_TRUE(succeeded(result));
  EXPECT_TRUE(contains(result.output, {"digest="}));
  EXPECT_TRUE(contains(result.errors, {"all gradients through rank 0's store"}));
}

}  // namespace
}  // namespace accel::tests
