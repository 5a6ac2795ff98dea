#include "support/command.hpp"

#include <fmt/ranges.h>

#include "base/text.hpp"

namespace accel::tests {

std::string CommandTest::command_path() { return ACCEL_COMMAND; }

testing::RunResult CommandTest::run(const Words& words, Variables variables,
                                    const std::string& input) {
  variables.emplace("HOME", temp_dir());
  for (const char* name : {"HF_HOME", "XDG_CACHE_HOME", "OMP_NUM_THREADS"}) {
    variables.emplace(name, std::nullopt);
  }
  return testing::run(words, {.environment = variables, .directory = temp_dir(), .input = input});
}

testing::RunResult CommandTest::accel(Words words, Variables variables, const std::string& input) {
  words.insert(words.begin(), command_path());
  return run(words, std::move(variables), input);
}

testing::RunResult CommandTest::show(std::string_view contents, Words flags, Variables variables) {
  write("config.yaml", contents);
  flags.insert(flags.begin(), {"config", "show", "--config_file", "config.yaml"});
  return accel(std::move(flags), std::move(variables));
}

void PythonTest::SetUp() {
  if (run({"sh", "-c", "python -c 'import accelerate'"}).exit_code != 0) {
    GTEST_SKIP() << "needs Python's Accelerate";
  }
}

Shown settings_in(const testing::RunResult& result) {
  Shown settings;
  Words path;
  std::istringstream lines(result.output);
  for (std::string line; std::getline(lines, line);) {
    const size_t colon = line.find(':');
    path.resize(line.find_first_not_of(' ') / 2);
    path.emplace_back(detail::trim(line.substr(0, colon)));
    std::string value(detail::trim(line.substr(colon + 1, line.find(" # ") - colon - 1)));
    if (value.starts_with('"')) value = value.substr(1, value.size() - 2);
    if (!value.empty()) settings[fmt::to_string(fmt::join(path, "."))] = value;
  }
  return settings;
}

AssertionResult shows(const testing::RunResult& result, const Shown& expected) {
  if (result.exit_code != 0) return succeeded(result);
  Shown actual = settings_in(result);
  for (const auto& [key, value] : expected) {
    if (actual[key] == value) continue;
    return ::testing::AssertionFailure() << key << " is '" << actual[key] << "', not " << value;
  }
  return ::testing::AssertionSuccess();
}

AssertionResult rejected(const testing::RunResult& result, Fragments fragments) {
  if (result.exit_code == 2) return contains(result.errors, fragments);
  return ::testing::AssertionFailure() << "exited with " << result.exit_code << ":\n"
                                       << result.output << result.errors;
}

}  // namespace accel::tests
