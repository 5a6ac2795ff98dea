#include <pty.h>

#include <csignal>
#include <future>
#include <random>

#include "base/machine.hpp"
#include "base/process.hpp"
#include "base/text.hpp"
#include "base/waiting.hpp"
#include "support/command.hpp"

namespace accel::tests {
namespace {

// Run by the tests below, as a job of its own.
TEST(LaunchedSubject, PrintsItsSettings) {
  if (std::getenv("IS_SUBJECT") == nullptr) GTEST_SKIP() << "only runs as another test's subject";
  const Accelerator accelerator;
  accelerator.print("ranks", accelerator.num_processes(), "steps",
                    accelerator.gradient_accumulation_steps(), "seed",
                    at::detail::getDefaultCPUGenerator().current_seed());
  EXPECT_TRUE(same_on_all_ranks(at::rand({2})));
}

Words subject() {
  return {"env", "IS_SUBJECT=1", std::filesystem::canonical("/proc/self/exe"),
          "--gtest_filter=LaunchedSubject.*"};
}

Words sorted_lines(const std::string& text) {
  auto lines = detail::split(detail::trim(text), '\n');
  std::ranges::sort(lines);
  return lines;
}

class Launch : public CommandTest {
 protected:
  testing::RunResult shell(int ranks, const Words& flags, const std::string& script,
                           Variables variables = {}) {
    return accel(Words{"launch", "--num_processes", std::to_string(ranks)} + flags +
                     Words{"sh", "-c", script},
                 std::move(variables));
  }

  // Each rank runs `setup`, starts a helper in a session of its own, and loops. Then `action` runs
  // with the launcher's id in $job.
  testing::RunResult disturb(int ranks, const std::string& flags, const std::string& setup,
                             const std::string& action) {
    write("rank.sh", setup + R"(
      setsid sleep 600 &
      echo $$ $PPID $! > starting$RANK && mv starting$RANK ids$RANK
      while :; do sleep 0.05; done)");
    // With job control on, a background job does not ignore SIGINT.
    return run({"bash", "-c",
                fmt::format(R"(
      rm -f ids*; set -m
      "$0" launch --num_processes {0} {1} sh rank.sh & job=$!
      until [ $(cat ids* 2>/dev/null | wc -l) = {0} ]; do sleep 0.05; done
      {2}
      wait $job)",
                            ranks, flags, action),
                command_path()});
  }

  AssertionResult all_have_ended(int ranks) {
    for (int rank = 0; rank < ranks; ++rank) {
      for (const auto& id :
           detail::split(read_file(temp_dir() / fmt::format("ids{}", rank)), ' ')) {
        const auto ended = [&] { return read_file("/proc/" + id + "/cmdline").empty(); };
        if (detail::wait_until(ended, detail::Seconds(20)) == detail::WaitResult::Ready) continue;
        kill(std::stoi(id), SIGKILL);
        return ::testing::AssertionFailure() << "a process of rank " << rank << " lives on";
      }
    }
    return ::testing::AssertionSuccess();
  }
};

TEST_F(Launch, StartsAsManyRanksAsTheConfigSaysAndHandsThemItsSettings) {
  write("run.yaml",
        "distributed_type: MULTI_CPU\nnum_processes: 3\nseed: 8\n"
        "strategy: {gradient_merge: {enable: true, k_steps: 5}}");
  const auto result = accel(Words{"launch", "--config_file", "run.yaml"} + subject());
  EXPECT_TRUE(contains(result.output, {"ranks 3 steps 5 seed 8"}));
  EXPECT_EQ(result.errors, "");
}

TEST_F(Launch, NeverStartsOneRankWhereSeveralWereMeant) {
  write("one.yaml", "distributed_type: 'NO'\nnum_processes: 1");
  const Words ranks{"0/2", "1/2"};
  const std::string script = "echo $RANK/$WORLD_SIZE";
  EXPECT_EQ(sorted_lines(shell(2, {"--config_file", "one.yaml"}, script).output), ranks);
  EXPECT_EQ(sorted_lines(accel({"launch", "--standalone", "--nnodes=1", "--nproc-per-node", "2",
                                "sh", "-c", script})
                             .output),
            ranks);
  write("many.yaml", "distributed_type: MULTI_CPU");
  EXPECT_TRUE(
      rejected(accel({"launch", "--config_file", "many.yaml", "true"}), {"--num_processes"}));
}

TEST_F(Launch, RanksThatCannotConnectDoNotTrainAlone) {
  for (const auto& [rank, size] :
       Shown{{"RANK", "WORLD_SIZE"}, {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}}) {
    const auto result = run(subject(), {{rank, "0"}, {size, "2"}});
    EXPECT_NE(result.exit_code, 0) << rank;
    EXPECT_TRUE(contains(result.output, {"rank 0 of 2", "accel launch --num_processes 2"}));
  }
  const auto result = run(subject(), {{"PMIX_RANK", "0"}});
  EXPECT_TRUE(contains(result.output, {"a PMIx launcher started this process as rank 0"}));
}

TEST_F(Launch, PassesTheProgramsArgumentsUntouched) {
  Words words{":", "", "--mca", "a", "b", "--help", "-n", "--", "\"q\"", "%41", "$(touch x)", "é"};
  std::mt19937 random(7);
  for (int count = 0; count < 40; ++count) {
    for (char& letter : words.emplace_back(random() % 8, ' ')) {
      letter = static_cast<char>(1 + (random() % 255));
    }
  }
  std::string expected;
  for (const std::string& word : words) expected += word + '\0';
  permissions(
      std::filesystem::path(write("my program", "#!/bin/sh\nprintf '%s\\0' \"$@\" > got$RANK")),
      std::filesystem::perms::owner_all);
  for (const int ranks : {1, 2}) {
    EXPECT_TRUE(succeeded(
        accel(Words{"launch", "--num_processes", std::to_string(ranks), "my program"} + words)));
    EXPECT_EQ(read_file(temp_dir() / fmt::format("got{}", ranks - 1)), expected);
  }
  EXPECT_TRUE(rejected(accel({"launch", write("train.py", "")}), {"not an executable file"}));
}

TEST_F(Launch, GivesItsInputToRank0) {
  EXPECT_EQ(accel({"launch", "--num_processes", "2", "cat"}, {}, "typed\n").output, "typed\n");
}

TEST_F(Launch, TakesOnlyTheInputThatRank0Reads) {
  write("rates", "1\n2\n3\n4\n");
  const auto result = run({"sh", "-c", R"(
      trials() {
        while read rate; do
          "$0" launch --num_processes 2 sh -c '[ $RANK = 1 ] || { read next; echo $0 $next; }' $rate
        done
      }
      trials < rates; cat rates | trials)",
                           command_path()});
  EXPECT_EQ(result.output, "1 2\n3 4\n1 2\n3 4\n");
}

TEST_F(Launch, GivesNoFileTheNumberOfAClosedStream) {
  for (const char* ranks : {"1", "2"}) {
    EXPECT_TRUE(succeeded(run({"sh", "-c", R"(
        "$0" launch --num_processes $1 --log_dir logs$1 sh -c 'cat; echo out; echo err >&2' <&- >&- 2>&-)",
                               command_path(), ranks})));
    EXPECT_EQ(read_file(temp_dir() / fmt::format("logs{}/rank_0/stdout.log", ranks)), "out\n");
  }
}

TEST_F(Launch, SaysWhichHelperWasKilled) {
  for (const auto& [ranks, transport] : {std::pair(1, "auto"), {2, "auto"}, {2, "store"}}) {
    const auto result =
        shell(ranks, {"--transport", transport}, "[ $RANK != 0 ] || kill -9 $PPID; sleep 600");
    EXPECT_EQ(result.exit_code, 128 + SIGKILL);
    EXPECT_TRUE(contains(result.errors, {"helper process 'accel run-rank'", "signal 9"}));
  }
}

// Sets $mpirun in a rank's shell.
constexpr std::string_view find_mpirun = R"sh(
    up() { sed -n 's/^PPid:\t//p' /proc/$1/status; }
    mpirun=$(up $(up $PPID)); )sh";

TEST_F(Launch, SaysWhyMpirunEndedAndEndsOneThatHangs) {
  if (!is_mpi_available()) GTEST_SKIP() << "needs MPI";
  const auto with_mpirun = [&](std::string_view script) {
    return shell(2, {}, fmt::format("[ $RANK = 0 ] || exec sleep 600; {}{}", find_mpirun, script),
                 {{"TMPDIR", temp_dir()}});
  };
  EXPECT_TRUE(
      contains(with_mpirun("kill -9 $mpirun; sleep 600").errors, {"mpirun was ended by signal 9"}));
  EXPECT_TRUE(contains(shell(2, {}, "true", {{"TMPDIR", write("file", "")}}).errors,
                       {"mpirun needs room for its files", "Set TMPDIR"}));
  // mpirun waits for `accel run-ranks`, which is stopped.
  const auto hung = with_mpirun("kill -STOP $(up $PPID); echo $mpirun > ids0; exit 7");
  EXPECT_EQ(hung.exit_code, 7);
  EXPECT_TRUE(contains(hung.errors, {"mpirun has not ended the failed job"}));
  EXPECT_TRUE(all_have_ended(1));
}

TEST_F(Launch, TurnsCtrlCIntoSigtermOnOneRankAsOnSeveral) {
  for (const char* ranks : {"1", "2"}) {
    std::array<int, 2> ends{};
    ASSERT_EQ(openpty(ends.data(), &ends[1], nullptr, nullptr, nullptr), 0);
    const detail::File keyboard(ends[0]);
    const detail::File terminal(ends[1]);
    auto job = std::async(std::launch::async, [&] {
      // A session's leader gets the first terminal that it opens.
      return run({"sh", "-c", R"(exec < "$2"; exec "$0" launch --num_processes $1 sh -c "$3" $1)",
                  command_path(), ranks, ttyname(terminal.get()),
                  "trap 'echo saved; exit 0' TERM; echo >> ready$0; while :; do sleep 0.05; done"});
    });
    const auto all_run = [&] {
      return std::to_string(read_file(temp_dir() / fmt::format("ready{}", ranks)).size()) == ranks;
    };
    EXPECT_TRUE(detail::poll_until(all_run, detail::Seconds(60)));
    detail::write_all(keyboard.get(), "\x03");
    const auto result = job.get();
    EXPECT_TRUE(succeeded(result));
    EXPECT_EQ(sorted_lines(result.output), Words(std::stoi(ranks), "saved"));
  }
}

TEST_F(Launch, ADryRunShowsTheCommandAndOriginsAndStartsNothing) {
  write("run.yaml", "# first\ntimeout: 9");
  const auto result =
      shell(2, {"--dry-run", "--config_file", "run.yaml", "--seed", "3"}, "touch ran");
  EXPECT_TRUE(succeeded(result));
  EXPECT_TRUE(contains(result.output, {"sh -c 'touch ran'", "ACCEL_TIMEOUT=9", "-n 2",
                                       "# run.yaml:2: timeout", "# --seed", "# default"}));
  EXPECT_FALSE(exists(temp_dir() / "ran"));
  ASSERT_TRUE(succeeded(run({"sh", "-c", detail::split(result.output, '\n').at(3)})));
  EXPECT_TRUE(exists(temp_dir() / "ran"));
}

TEST_F(Launch, SharesTheCoresUnlessToldOtherwise) {
  const std::string script = "[ $RANK != 0 ] || echo $OMP_NUM_THREADS";
  const Variables inherited{{"OMP_NUM_THREADS", "5"}};
  EXPECT_EQ(shell(2, {}, script).output,
            fmt::format("{}\n", std::max(1, detail::usable_cores() / 2)));
  EXPECT_EQ(shell(2, {}, script, inherited).output, "5\n");
  EXPECT_EQ(shell(2, {"--num_cpu_threads_per_process", "7"}, script, inherited).output, "7\n");
}

TEST_F(Launch, BindsRanksToCoresOnlyIfAsked) {
  if (detail::usable_cores() < 2) GTEST_SKIP() << "needs 2 cores";
  const std::string script = "grep Cpus_allowed_list /proc/self/status";
  const Words free = sorted_lines(shell(2, {}, script).output);
  const Words bound = sorted_lines(shell(2, {"--enable_cpu_affinity"}, script).output);
  EXPECT_EQ(free.at(0), free.at(1));
  EXPECT_NE(bound.at(0), bound.at(1));
}

TEST_F(Launch, WritesLogsAndPrefixesForEachRank) {
  const std::string script = "echo out$RANK; printf err$RANK >&2";
  const auto result =
      shell(2, {"--log_dir", "my logs", "-t", "0:3,1:2", "-r", "1", "--role", "w"}, script);
  EXPECT_EQ(result.output, "[w0]:out0\n");
  EXPECT_EQ(sorted_lines(result.errors), (Words{"[w0]:err0", "[w1]:err1"}));
  EXPECT_EQ(shell(1, {"--log_dir", "my logs"}, script).output, "out0\n");
  EXPECT_EQ(read_file(temp_dir() / "my logs/rank_0/stdout.log"), "out0\nout0\n");
  EXPECT_EQ(read_file(temp_dir() / "my logs/rank_1/stdout.log"), "out1\n");
  EXPECT_EQ(read_file(temp_dir() / "my logs/rank_1/stderr.log"), "err1");
  EXPECT_EQ(sorted_lines(shell(2, {"--tee", "1"}, "seq 20000").output).size(), 40000U);
  EXPECT_TRUE(rejected(shell(1, {"--tee", "4"}, script), {"--tee is '4'"}));
  EXPECT_TRUE(rejected(shell(1, {"--redirects", "3"}, script), {"needs --log_dir"}));
  EXPECT_TRUE(rejected(shell(1, {"--log_dir", write("file", "")}, script), {"cannot write"}));
}

TEST_F(Launch, AFailingRankEndsTheJobAndIsTheOnlyOneNamed) {
  const auto exited = shell(3, {}, "[ $RANK = 1 ] && exit 7; sleep 600");
  EXPECT_EQ(exited.exit_code, 7);
  EXPECT_TRUE(contains(exited.errors, {"accel: rank 1 on ", "exited with code 7"}));
  EXPECT_EQ(sorted_lines(exited.errors).size(), 1U) << exited.errors;
  const auto killed = shell(2, {}, "[ $RANK = 0 ] && kill -KILL $$; sleep 600");
  EXPECT_EQ(killed.exit_code, 128 + SIGKILL);
  EXPECT_TRUE(contains(killed.errors, {"rank 0", "signal 9"}));
}

TEST_F(Launch, LeavesNoOrphanHoweverItIsEnded) {
  for (const int ranks : {1, 2}) {
    for (const int signal : {SIGINT, SIGTERM, SIGKILL}) {
      const auto result = disturb(ranks, "", "", fmt::format("kill -{} $job", signal));
      EXPECT_EQ(result.exit_code, 128 + signal);
      EXPECT_TRUE(all_have_ended(ranks)) << "after signal " << signal;
    }
  }
}

TEST_F(Launch, ForwardsSignalsAndWaitsForTheLastSave) {
  const auto result = disturb(
      2, "", "trap 'touch warned$RANK' USR1; trap 'sleep 2; echo saved$RANK; exit 0' TERM",
      "kill -USR1 $job; until [ -e warned0 -a -e warned1 ]; do sleep 0.05; done; kill -- -$job");
  EXPECT_TRUE(succeeded(result));
  EXPECT_EQ(sorted_lines(result.output), (Words{"saved0", "saved1"}));
  EXPECT_EQ(result.errors.find("Forwarding"), std::string::npos);
}

TEST_F(Launch, KillsRanksThatOutstayTheGracePeriod) {
  for (const int ranks : {1, 2}) {
    const auto result =
        disturb(ranks, "--shutdown_timeout 0.5", "trap 'sleep 10; touch late' TERM", "kill $job");
    EXPECT_EQ(result.exit_code, 128 + SIGTERM);
    EXPECT_TRUE(all_have_ended(ranks));
    EXPECT_FALSE(exists(temp_dir() / "late"));
  }
}

TEST_F(Launch, TwoJobsShareAHostWhateverTheirPort) {
  for (const int port : {testing::free_port(), 0}) {
    if (port == 0 && !detail::runs_slow_tests()) continue;
    const auto result = run({"sh", "-c", R"("$0" "$@" & "$0" "$@" && wait $!)", command_path(),
                             "test", "--main_process_port", std::to_string(port)});
    EXPECT_TRUE(succeeded(result));
    EXPECT_EQ(sorted_lines(result.output).size(), 2U);
  }
}

}  // namespace
}  // namespace accel::tests
