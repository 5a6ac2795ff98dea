// The hub example from end to end, beside Accelerate. HUB_MODEL names the folder of a downloaded
// model, to use in place of a tiny one.
#include <regex>

#include "support/command.hpp"

namespace accel::tests {
namespace {

class HubExample : public PythonTest {
 protected:
  testing::RunResult run_here(const Words& words) {
    auto result = testing::run(words, {.timeout = std::chrono::minutes(8),
                                       .environment = {{"GLOO_SOCKET_IFNAME", "lo"}},
                                       .directory = temp_dir()});
    EXPECT_TRUE(succeeded(result));
    return result;
  }

  static at::Tensor losses_of(const testing::RunResult& result) {
    const std::regex pattern("loss=([0-9.]+)");
    std::vector<double> losses;
    const std::string& text = result.output;
    for (std::sregex_iterator match(text.begin(), text.end(), pattern), end; match != end; ++match)
      losses.push_back(std::stod((*match)[1]));
    return at::tensor(losses, at::kDouble);
  }
};

TEST_F(HubExample, GivesAcceleratesLossesAndAModelThatTransformersOpens) {
  const std::string helper = PROJECT_FOLDER "/tests/exported/hub.py";
  const char* published = std::getenv("HUB_MODEL");
  const std::string model = published != nullptr ? published : "tiny";
  const std::string rate = published != nullptr ? "5e-5" : "1e-2";
  if (published == nullptr) run_here({"python", helper, "tiny"});
  const std::string project = PROJECT_FOLDER;
  run_here({"python", project + "/examples/hub/export.py", project + "/LICENSE", "data", "--model",
            model});
  const auto ours =
      run_here({command_path(), "launch", "--cpu", "--num_processes=2", "--project_dir=run",
                "--sharding_strategy=FULL_SHARD", HUB_EXAMPLE, "--steps", "10", "--context", "32",
                "--shuffle", "0", "--learning_rate", rate});
  const auto theirs = run_here({"torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1",
                                fmt::format("--master-port={}", testing::free_port()), helper,
                                "train", model, "32", rate});
  ASSERT_EQ(losses_of(theirs).numel(), 10);
  EXPECT_TRUE(close(losses_of(ours), losses_of(theirs), 1e-3));
  fmt::print("{}largest difference: {:.1e}\n", ours.output,
             (losses_of(ours) - losses_of(theirs)).abs().max().item<double>());
}

}  // namespace
}  // namespace accel::tests
