#pragma once

#include "support/checks.hpp"

namespace accel::tests {

/// Runs small.py in a new folder. Python takes seconds, so a suite does that once.
class SmallExports {
 public:
  explicit SmallExports(bool with_odd_files) {
    std::vector<std::string> words{"python3", PROJECT_FOLDER "/tests/exported/small.py"};
    if (with_odd_files) words.emplace_back("odd");
    const auto result =
        testing::run(words, {.timeout = std::chrono::minutes(4), .directory = folder_.path()});
    if (result.exit_code != 0) throw std::runtime_error("small.py failed: " + result.errors);
  }

  static bool can_be_made() {
    const std::string finds = "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))";
    static const bool can = testing::run({"sh", "-c", "python3 -c \"$0\"", finds}).exit_code == 0;
    return can;
  }

  [[nodiscard]] std::filesystem::path path(const std::string& name) const {
    return folder_.path() / name;
  }

 private:
  detail::TemporaryFolder folder_;
};

}  // namespace accel::tests
