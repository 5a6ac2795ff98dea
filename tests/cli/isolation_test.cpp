// A job admits only its own ranks, listens no wider than it must, and passes on no secret.
#include "base/text.hpp"
#include "support/hosts.hpp"

namespace accel::tests {
namespace {

class Isolation : public CommandTest {
 protected:
  /// In the script, `rank R ARGUMENTS...` starts a rank of 2 by hand, and $0 is the accel command.
  testing::RunResult by_hand(const std::string& script) {
    return run({"bash", "-c", R"(rank() { RANK=$1 WORLD_SIZE=2 "$PROGRAM" "${@:2}"; }; )" + script,
                command_path()},
               {{"PROGRAM", FAILING_PROGRAM},
                {"MASTER_ADDR", "localhost"},
                {"MASTER_PORT", std::to_string(testing::free_port())}});
  }
};

TEST_F(Isolation, ARankOfAnotherJobOnThePortIsRefusedAndTheJobGoesOn) {
  const auto result = by_hand(R"(
      mkdir elsewhere; rank 0 1 place & first=$!
      rank 1 2 place 2> arguments & second=$!
      (cd elsewhere; rank 1 1 place 2> ../folder); wait $second
      rank 0 2 place 2> port; rank 1 1 place; wait $first)");
  EXPECT_TRUE(succeeded(result));
  EXPECT_TRUE(contains(result.output, {"place=0/2", "place=1/2"}));
  for (const char* file : {"arguments", "folder"}) {
    EXPECT_TRUE(contains(read_file(temp_dir() / file), {"another job uses", "ACCEL_JOB_ID"}));
  }
  EXPECT_TRUE(contains(read_file(temp_dir() / "port"), {"Give each job its own"}));
}

TEST_F(Isolation, TwoCopiesOfOneCommandAreRefusedRatherThanMixed) {
  const auto result = by_hand(R"(
      export WORLD_SIZE=3; copy() { RANK=$1 "$PROGRAM" 1 place; }
      copy 0 & copy 1 & copy 1 &
      # Rank 0 makes two connections to its own store.
      connected=":$(printf %04X $MASTER_PORT) 01 "
      until [ $(cat /proc/net/tcp* | grep -c "$connected") -ge 4 ]; do sleep 0.05; done
      copy 2; wait)");
  EXPECT_EQ(result.output, "");
  EXPECT_TRUE(contains(result.errors, {"two processes came as rank 1"}));
}

TEST_F(Isolation, AProgramThatARankStartsIsAJobOfItsOwn) {
  Words transports{"auto"};
  if (detail::runs_slow_tests()) transports.emplace_back("store");
  for (const std::string& transport : transports) {
    const auto result = accel(
        {"launch", "--num_processes", "2", "--transport", transport, FAILING_PROGRAM, "3", "shell"},
        {{"ACTION", R"("$PROGRAM" 1 place; "$ACCEL" launch --num_processes 2 "$PROGRAM" 1 place)"},
         {"PROGRAM", FAILING_PROGRAM},
         {"ACCEL", command_path()}});
    EXPECT_TRUE(succeeded(result));
    EXPECT_TRUE(contains(result.output, {"place=0/1", "place=0/2", "place=1/2", "digest="}));
  }
}

TEST_F(Isolation, TheInnermostLauncherCounts) {
  const auto outer = accel(
      {"launch", "--num_processes", "2", "--transport", "store", FAILING_PROGRAM, "1", "place"},
      {{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}});
  EXPECT_TRUE(contains(outer.output, {"place=0/2", "place=1/2"})) << outer.errors;
  const auto inner = run({"sh", "-c", R"(RANK=0 WORLD_SIZE=1 "$0" 1 place; true)", FAILING_PROGRAM},
                         {{"OMPI_COMM_WORLD_RANK", "1"}, {"OMPI_COMM_WORLD_SIZE", "4"}});
  EXPECT_EQ(inner.output, "place=0/1\n") << inner.errors;
}

TEST_F(Isolation, NoSecretIsForwardedOrPrinted) {
  const Variables variables{{"HF_TOKEN", "hush"},
                            {"MLFLOW_TRACKING_PASSWORD", "hush"},
                            {"MLFLOW_TRACKING_URI", "https://me:hush@127.0.0.1"},
                            {"ACCEL_DATABASE", "hush"},
                            {"NCCL_SECRET", "hush"},
                            {"DATABASE", "hush"},
                            {"NCCL_IB_PKEY", "1"},
                            {"DATA_KEY", "hush"},
                            {"ACCEL_FORWARD_ENV", "DATA_KEY"}};
  EXPECT_FALSE(contains(accel({"env"}, variables).output, {"hush"}));
  EXPECT_TRUE(contains(accel({"env"}, variables).output, {"NCCL_IB_PKEY=1", "ACCEL_DATABASE"}));
  if (!is_mpi_available()) return;
  const Words plan{"launch", "--dry_run", "--mpirun_hostfile", write("hosts", "a\nb"), "--seed",
                   "1",      "x"};
  const std::string shown = accel(plan, variables).output;
  EXPECT_TRUE(contains(shown, {"-x ACCEL_SEED", "-x PATH", "-x NCCL_IB_PKEY", "-x DATA_KEY"}));
  for (const char* part : {"hush", "HF_TOKEN", "MLFLOW_TRACKING", "DATABASE", "NCCL_SECRET"}) {
    EXPECT_FALSE(contains(shown, {part}));
  }
  EXPECT_TRUE(rejected(accel(plan, {{"ACCEL_FORWARD_ENV", "UNSET"}}), {"lists 'UNSET'"}));
}

using Listening = TwoHostsTest;

TEST_F(Listening, IsOnLoopbackOnOneHostAndOnOneInterfaceBetweenHosts) {
  const auto result = with_two_launchers(R"(
      set -e; export ACTION='ss -Hltn | tr -s " " | cut -d" " -f4 > $TO'
      TO=mpi accel launch --num_processes 2 "$1" 2 shell
      export MASTER_ADDR=10.77.0.1 MASTER_PORT=29500 WORLD_SIZE=2 ACCEL_JOB_ID=named
      for ranks in 2 1; do
        export TO=store$ranks LOCAL_WORLD_SIZE=$ranks
        RANK=0 "$1" 2 none & RANK=1 "$1" 2 shell; wait $!  # The id lets their arguments differ.
      done)",
                                         {FAILING_PROGRAM});
  ASSERT_TRUE(succeeded(result));
  const Words addresses = detail::split(detail::trim(read_file(temp_dir() / "mpi")), '\n');
  EXPECT_FALSE(addresses.empty());
  for (const std::string& address : addresses) {
    EXPECT_TRUE(address.starts_with("127.0.0.1:") || address.starts_with("[::1]:")) << address;
  }
  EXPECT_EQ(read_file(temp_dir() / "store2"), "127.0.0.1:29500\n");
  EXPECT_EQ(read_file(temp_dir() / "store1"), "10.77.0.1:29500\n");
}

}  // namespace
}  // namespace accel::tests
