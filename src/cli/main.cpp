#include <accel/capabilities.hpp>

#include <algorithm>
#include <map>
#include <vector>

#include "base/report.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view main_help = R"(Usage: accel COMMAND [ARGUMENTS]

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
  const std::map<std::string, int (*)(Words)> commands{{"launch", launch_command},
                                                       {"config", config_command},
                                                       {"env", env_command},
                                                       {"estimate-memory", estimate_memory_command},
                                                       {"test", test_command},
                                                       {"inspect", inspect_command},
                                                       {"merge-weights", merge_weights_command}};
  if (words.empty() || words[0] == "--help" || words[0] == "-h" || words[0] == "help") {
    fmt::print(words.empty() ? stderr : stdout, "{}", main_help);
    return words.empty() ? 2 : 0;
  }
  if (words[0] == "--version") {
    fmt::print("accel {}\n", version());
    return 0;
  }
  if (const auto found = commands.find(words[0]); found != commands.end()) {
    return found->second(words.subspan(1));
  }
  if (words[0] == "run-ranks") return run_ranks_command(words.subspan(1));
  if (words[0] == "run-rank") return run_rank_command(words.subspan(1));
  fail("{} is not a command. Did you mean {}?", printable(words[0]),
       nearest(words[0], map_keys(commands)));
}

}  // namespace

std::optional<CommandLine> read_command_line(Words words, std::string_view help,
                                             const std::vector<std::string>& known) {
  CommandLine line;
  for (size_t index = 0; index < words.size(); ++index) {
    const std::string& word = words[index];
    if (word == "--help" || word == "-h") {
      fmt::print("{}", help);
      return std::nullopt;
    }
    if (!word.starts_with("--")) {
      line.operands.push_back(word);
      continue;
    }
    std::string flag = word.substr(0, word.find('='));
    std::replace(flag.begin() + 2, flag.end(), '-', '_');
    const bool has_value = flag.size() < word.size();
    if (std::ranges::count(known, flag + '=') > 0) {
      if (!has_value && ++index == words.size()) fail("{} needs a value", flag);
      line.flags[flag] = has_value ? word.substr(flag.size() + 1) : words[index];
    } else if (!has_value && std::ranges::count(known, flag) > 0) {
      line.flags[flag] = "";
    } else {
      fail("{} is not a flag of this command. Did you mean {}?", printable(word),
           split(nearest(flag, known), '=').at(0));
    }
  }
  return line;
}

}  // namespace accel::detail

int main(int argc, char** argv) try {
  const int code = accel::detail::dispatch(std::vector<std::string>(argv + 1, argv + argc));
  if (std::fflush(stdout) != 0) accel::detail::fail("cannot write to standard output");
  return code;
} catch (const std::exception& error) {
  std::fputs((std::string(error.what()) + '\n').c_str(), stderr);
  return 2;
}
