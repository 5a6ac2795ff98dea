#include "support/hosts.hpp"

namespace accel::tests {

void TwoHostsTest::SetUp() {
  if (run({"sh", "-c", "unshare --net --uts ip link add one type veth peer name two"}).exit_code !=
      0) {
    GTEST_SKIP() << "needs iproute2 and the right to make network namespaces";
  }
  write("hosts", "10.77.0.1 slots=2\n10.77.0.2 slots=2\n");
}

testing::RunResult TwoHostsTest::on_first_host(const Words& command, Variables variables) {
  Words words{"bash", std::filesystem::path(PROJECT_FOLDER) / "tests/cli/two_hosts.sh"};
  words.insert(words.end(), command.begin(), command.end());
  return run(words, std::move(variables));
}

testing::RunResult TwoHostsTest::with_two_launchers(const std::string& script,
                                                    const Words& arguments) {
  Words words{"bash", "-c", R"(
    accel() { "$0" "$@"; }
    on_second() { nsenter --net --uts --target "$SECOND_HOST" "$@"; }
    on_each() {
      local job=(launch --num_machines 2 --num_processes 4 --main_process_ip 10.77.0.1)
      on_second "$0" "${job[@]}" --machine_rank 1 "$@" & second=$!
      "$0" "${job[@]}" --machine_rank 0 "$@" & first=$!
    }
    )" + script,
              command_path()};
  words.insert(words.end(), arguments.begin(), arguments.end());
  return on_first_host(words);
}

}  // namespace accel::tests
