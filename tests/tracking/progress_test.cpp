#include <random>

#include "support/command.hpp"
#include "tracking/progress_line.hpp"

namespace accel::tests {
namespace {

using Progress = CommandTest;

TEST_F(Progress, ALineHasTheRateAndTheTimeLeft) {
  detail::Progress progress{.options = {.description = "train", .total = 200},
                            .done = 50,
                            .seconds = 3725,
                            .rate = 0.5,
                            .postfix = "loss\n2"};
  EXPECT_EQ(progress_line(progress, 0),
            "train:  25% 50/200, 1:02:05, 5:00 left, 2.0 s/step, loss\\x0a2");
  EXPECT_TRUE(contains(progress_line(progress, 85), {" 25% [#####---------------] 50/200"}));
  progress = {.options = {.unit = "token"}, .done = 7, .seconds = 1, .rate = 1234};
  EXPECT_EQ(progress_line(progress, 80), "7, 0:01, 1234 token/s");
}

TEST_F(Progress, ALineNeverFillsTheTerminal) {
  std::mt19937 random(0);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  for (int trial = 0; trial < 2000; ++trial) {
    const detail::Progress progress{
        .options = {.description = std::string(below(40), 'd'), .total = below(50)},
        .done = below(60),
        .seconds = static_cast<double>(below(100'000)),
        .rate = static_cast<double>(below(100)) / 7,
        .postfix = std::string(below(40), 'p')};
    const auto columns = static_cast<int>(1 + below(150));
    ASSERT_LT(std::ssize(progress_line(progress, columns)), columns);
  }
}

#ifdef GPT_EXAMPLE
TEST_F(Progress, UnderTheLauncherItRedrawsInATerminalAndWritesPlainLinesToALog) {
  const auto in_terminal = [&](const Words& flags) {
    Words words{"python3", "-c", "import pty, sys; pty.spawn(sys.argv[1:])", command_path()};
    words.insert(words.end(), {"launch", "--cpu", "--num_processes", "2"});
    words.insert(words.end(), flags.begin(), flags.end());
    words.insert(words.end(), {GPT_EXAMPLE, "--steps", "20"});
    return run(words, {{"TERM", "xterm"}}).output;
  };
  EXPECT_TRUE(contains(in_terminal({}), {"\r  0% [---", "\x1b[K\x1bM\r", "\x1b[K100% [###"}));
  EXPECT_TRUE(contains(in_terminal({"--log_dir", "logs"}), {"100% 20/20"}));
  const std::string log = read_file(temp_dir() / "logs/rank_0/stderr.log");
  EXPECT_EQ(log.find_first_of("\r\x1b"), std::string::npos);
  EXPECT_EQ(std::ranges::count(log, '\n'), 11) << log;
  EXPECT_EQ(read_file(temp_dir() / "logs/rank_1/stderr.log"), "");
}
#endif

TEST_F(Progress, ATrackerThatAccelLacksIsRefusedByName) {
  EXPECT_TRUE(rejected(show("log_with: [TensorBoard, wandb]"), {"wandb", "docs/tracking.md"}));
  EXPECT_TRUE(shows(show("log_with: no"), {{"log_with", "no"}}));
}

}  // namespace
}  // namespace accel::tests
