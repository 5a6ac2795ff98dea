#include <netinet/in.h>
#include <sys/socket.h>

#include "base/process.hpp"
#include "support/checks.hpp"

namespace accel::tests {
namespace {

using TestTools = FileTest;

// Run by the tests below, as a job of its own.
TEST(Subject, PassesUnlessThisRankIsToFail) {
  const char* failing = std::getenv("FAILING_RANK");
  if (failing == nullptr) GTEST_SKIP() << "only runs as another test's subject";
  const Accelerator accelerator;
  ASSERT_NE(accelerator.process_index(), std::stoi(failing)) << "planted";
  accelerator.wait_for_everyone();
}

TEST(Subject, IsSlow) {
  ACCEL_REQUIRE_SLOW();
  EXPECT_NE(std::getenv("RUN_SLOW"), nullptr);
}

testing::RunResult run_subject(int ranks, const std::string& name, const std::string& variable,
                               std::optional<std::string> value) {
  return testing::launch(
      ranks, {std::filesystem::canonical("/proc/self/exe"), "--gtest_filter=Subject." + name + "*"},
      {.environment = {{variable, std::move(value)}}});
}

TEST_F(TestTools, AFailureOnAnyRankFailsTheJobAndIsShown) {
  EXPECT_TRUE(succeeded(run_subject(2, "Passes", "FAILING_RANK", "9")));
  const auto result = run_subject(2, "Passes", "FAILING_RANK", "1");
  EXPECT_EQ(result.exit_code, 1);
  EXPECT_TRUE(contains(result.errors, {"rank 1: ", "planted"}));
}

TEST_F(TestTools, ASuiteThatOnlySkipsDoesNotPass) {
  EXPECT_EQ(run_subject(2, "IsSlow", "RUN_SLOW", std::nullopt).exit_code, 77);
  EXPECT_EQ(run_subject(1, "IsSlow", "RUN_SLOW", "Yes").exit_code, 0);
  EXPECT_TRUE(contains(run_subject(1, "IsSlow", "RUN_SLOW", "maybe").output,
                       {"RUN_SLOW is 'maybe'", "FAILED"}));
}

TEST_F(TestTools, RunPassesInputVariablesAndFolderAndCapturesBothStreams) {
  write("marker", "here");
  const auto result =
      testing::run({"sh", "-c", "cat - marker; echo \"$GREETING${HOME-}\" >&2; exit 3"},
                   {.environment = {{"GREETING", "hello"}, {"HOME", std::nullopt}},
                    .directory = temp_dir(),
                    .input = "typed "});
  EXPECT_EQ(std::tie(result.exit_code, result.output, result.errors),
            std::make_tuple(3, "typed here", "hello\n"));
  EXPECT_EQ(testing::run({"sh", "-c", "kill -9 $$"}).exit_code, 137);
  EXPECT_TRUE(refuses([] { testing::run({"no-such-program"}); }, {"no-such-program", "PATH"}));
}

TEST_F(TestTools, RunEndsACommandThatTakesTooLong) {
  const auto result = testing::run({"sh", "-c", "echo started; sleep 600"},
                                   {.timeout = std::chrono::milliseconds(500)});
  EXPECT_TRUE(result.timed_out);
  EXPECT_NE(result.exit_code, 0);
  EXPECT_EQ(result.output, "started\n");
}

TEST_F(TestTools, ATemporaryFolderGoesWithItsContents) {
  std::filesystem::path path;
  {
    const detail::TemporaryFolder folder;
    path = folder.path();
    ASSERT_TRUE(create_directory(path / "inside"));
  }
  EXPECT_FALSE(exists(path));
}

TEST_F(TestTools, AFreePortCanBeBound) {
  const detail::File socket(::socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address{.sin_family = AF_INET,
                            .sin_port = htons(testing::free_port()),
                            .sin_addr = {htonl(INADDR_LOOPBACK)},
                            .sin_zero = {}};
  EXPECT_NE(address.sin_port, 0);
  EXPECT_EQ(bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
}

}  // namespace
}  // namespace accel::tests
