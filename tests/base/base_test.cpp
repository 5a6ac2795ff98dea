#include <fcntl.h>
#include <unistd.h>

#include <random>

#include "base/cpu_quota.hpp"
#include "base/integers.hpp"
#include "base/process.hpp"
#include "base/regex.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "base/waiting.hpp"
#include "support/checks.hpp"

namespace accel::tests {
namespace {

using namespace detail;

TEST(EvenPart, TilesTheWholeInPartsThatDifferByOneGranuleAtMost) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const int64_t count = std::uniform_int_distribution(0, 100000)(random);
    const int64_t parts = std::uniform_int_distribution(1, 1024)(random);
    const int64_t granule = std::uniform_int_distribution(1, 64)(random);
    int64_t end = 0;
    for (int64_t index = 0; index < parts; ++index) {
      const Range part = even_part(count, parts, index, granule);
      ASSERT_EQ(part.begin, end);
      ASSERT_TRUE(part.end == count || part.end % granule == 0);
      ASSERT_LE(std::abs(part.size() - (count / parts)), granule);
      end = part.end;
    }
    ASSERT_EQ(end, count);
  }
}

using CpuQuota = FileTest;

TEST_F(CpuQuota, IsTheLeastOfTheOwnGroupAndThoseAboveInBothVersions) {
  const std::string root = temp_dir();
  for (const char* group : {"v2/slice/job", "v1/job"}) create_directories(temp_dir() / group);
  write("cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/container/job\n0::/slice/job\n");
  write("mountinfo", fmt::format("1 0 0:1 / {0}/v2 rw shared:4 - cgroup2 cgroup2 rw\n"
                                 "2 0 0:2 /container {0}/v1 rw - cgroup cgroup rw,cpu,cpuacct\n",
                                 root));
  write("v2/slice/job/cpu.max", "max 100000\n");
  write("v1/job/cpu.cfs_quota_us", "-1\n");
  write("v1/job/cpu.cfs_period_us", "50000\n");
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  write("v2/slice/job/cpu.max", "800000 100000\n");
  EXPECT_EQ(cpu_quota(root), 8);
  write("v2/slice/cpu.max", "250000 100000\n");
  EXPECT_EQ(cpu_quota(root), 3);
  write("v1/job/cpu.cfs_quota_us", "100000\n");
  EXPECT_EQ(cpu_quota(root), 2);
}

using ClosedOutput = FileTest;

TEST_F(ClosedOutput, DoesNotLeadIntoTheNextFile) {
  const std::string path = write("events", "");
  const File saved(dup(STDOUT_FILENO));
  ::close(STDOUT_FILENO);
  {
    const File events(open(path.c_str(), O_WRONLY));
    write_all(STDOUT_FILENO, "printed");
    write_all(events.get(), "logged");
  }
  dup2(saved.get(), STDOUT_FILENO);
  EXPECT_EQ(read_file(path), "logged");
}

TEST(Report, ListsRanksAsRuns) {
  EXPECT_EQ(describe_ranks(std::vector{3}), "rank 3");
  EXPECT_EQ(describe_ranks(std::vector{0, 1, 2, 5, 7, 8}), "ranks 0-2, 5, 7-8");
}

TEST(Waiting, EndsWhenReadyOrLateOrCancelled) {
  int polls = 0;
  EXPECT_EQ(wait_until([&] { return ++polls > 200; }, Seconds(60)), WaitResult::Ready);
  EXPECT_EQ(wait_until([] { return false; }, Seconds(0.01)), WaitResult::TimedOut);
  const std::atomic<bool> cancelled = true;
  EXPECT_EQ(wait_until([] { return false; }, Seconds(60), &cancelled), WaitResult::Cancelled);
}

TEST(Text, ReadsNumbersAsPeopleWriteThem) {
  EXPECT_EQ(parse_integer(" +1_000 "), 1000);
  EXPECT_EQ(parse_integer("2e8"), 200000000);
  EXPECT_EQ(parse_integer("4.0"), 4);
  EXPECT_EQ(parse_number("1e-4"), 1e-4);
  for (const char* text : {"", "1.5", "1,000", "_1", "4 gpus", "+-1", "1e30", "nan", "0x10"}) {
    EXPECT_FALSE(parse_integer(text)) << text;
  }
  EXPECT_FALSE(parse_number("inf"));
}

TEST(Text, QuotedWordsComeBackFromAShellUnchanged) {
  std::mt19937 random(2);
  constexpr std::string_view letters = "ab '\"\\$`;&|*?~#\n(){}!";
  std::vector<std::string> words{"printf", "%s\\0"};
  std::string expected;
  for (int count = 0; count < 200; ++count) {
    std::string& word = words.emplace_back(random() % 6, ' ');
    for (char& letter : word) letter = letters[random() % letters.size()];
    expected += word + '\0';
  }
  EXPECT_EQ(testing::run({"sh", "-c", shell_quoted(words)}).output, expected);
}

TEST(Regex, MatchesWholeTextsAndNeverOverflowsTheStack) {
  EXPECT_EQ(regex_groups("(x)?(a|ab)", "ab"), (std::vector<std::string>{"ab", "", "ab"}));
  EXPECT_TRUE(regex_groups("a", "ab").empty());
  EXPECT_FALSE(regex_groups("(a|b)*", std::string(200000, 'a')).empty());
  EXPECT_TRUE(refuses([] { regex_groups("(a+)+", std::string(60, 'a') + 'b'); }, {"Simplify"}));
}

TEST(Versions, AreOrderedLikePythonPackages) {
  const std::vector<std::string> rising{"1.9", "2.1.dev1",  "2.1.0.a0+32f93b1", "2.1b2", "2.1rc1",
                                        "2.1", "2.1.post1", "v2.1.1",           "2.10"};
  for (size_t left = 0; left < rising.size(); ++left) {
    for (size_t right = 0; right < rising.size(); ++right) {
      const auto holds = [&](const char* operation) {
        return compare_versions(rising[left], operation, rising[right]);
      };
      EXPECT_EQ(
          std::tuple(holds("<"), holds("<="), holds("=="), holds("!="), holds(">="), holds(">")),
          std::tuple(
              left<right, left <= right, left == right, left != right, left >= right, left> right))
          << rising[left] << " and " << rising[right];
    }
  }
  EXPECT_TRUE(compare_versions("2.14.0+cpu", "==", "2.14"));
  EXPECT_TRUE(is_torch_version(">=", "2.11"));
  EXPECT_FALSE(is_torch_version("<", "2"));
}

TEST(Versions, RefuseWhatIsNoVersionOrOperation) {
  for (const char* text : {"", "two", "2..1", "2.1.", "2.1 beta", "-1"}) {
    EXPECT_TRUE(refuses([&] { compare_versions(text, "<", "2"); }, {"is not a version"})) << text;
  }
  EXPECT_TRUE(refuses([] { compare_versions("1", "=>", "2"); }, {"'=>'"}));
}

}  // namespace
}  // namespace accel::tests
