#include <accel/capabilities.hpp>

#include <map>
#include <vector>

#include "base/report.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view help = R"(Usage: accel COMMAND [ARGUMENTS]

  launch            Start a program on several ranks
  config            Write a config file, or show what one resolves to
  env               Describe this set-up, for a bug report
  estimate-memory   Show what each sharding strategy needs for a model
  inspect           List and verify a checkpoint
  merge-weights     Write a checkpoint's weights to one file
  test              Check that training on several ranks works here

`accel COMMAND --help` says more. `accel --version` prints the version.
)";

int dispatch(Words words) {
  const std::map<std::string, int (*)(Words)> commands{
      {"launch", launch_command},     {"config", config_command},
      {"env", env_command},           {"estimate-memory", estimate_memory_command},
      {"test", test_command},         {"stand-in", stand_in_command},
      {"inspect", inspect_command},   {"merge-weights", merge_weights_command},
      {"run-rank", run_rank_command}, {"run-ranks", run_ranks_command}};
  if (words.empty() || words[0] == "--help" || words[0] == "-h" || words[0] == "help") {
    fmt::print(words.empty() ? stderr : stdout, "{}", help);
    return words.empty() ? 2 : 0;
  }
  if (words[0] == "--version") {
    fmt::print("accel {}\n", version());
    return 0;
  }
  if (const auto found = commands.find(words[0]); found != commands.end()) {
    return found->second(words.subspan(1));
  }
  const std::vector<std::string> names{"launch",  "config",        "env", "estimate-memory",
                                       "inspect", "merge-weights", "test"};
  fail("{} is not a command. Did you mean {}?", printable(words[0]), nearest(words[0], names));
}

}  // namespace
}  // namespace accel::detail

int main(int argc, char** argv) try {
  const int code = accel::detail::dispatch(std::vector<std::string>(argv + 1, argv + argc));
  if (std::fflush(stdout) != 0) accel::detail::fail("cannot write to standard output");
  return code;
} catch (const std::exception& error) {
  std::fputs((std::string(error.what()) + '\n').c_str(), stderr);
  return 2;
}
