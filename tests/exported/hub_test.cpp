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

  static at::Tensor losses_of(const testing::RunResult& result,
                              const std::string& label = "loss=") {
    const std::regex pattern(label + "([0-9.]+)");
    std::vector<double> losses;
    const std::string& text = result.output;
    for (std::sregex_iterator match(text.begin(), text.end(), pattern), end; match != end; ++match)
      losses.push_back(std::stod((*match)[1]));
    return at::tensor(losses, at::kDouble);
  }

  void export_model() {
    if (published == nullptr) run_here({"python", helper, "tiny"});
    const std::string project = PROJECT_FOLDER;
    run_here({"python", project + "/examples/hub/export.py", project + "/LICENSE", "data",
              "--model", model});
  }

  std::string helper = PROJECT_FOLDER "/tests/exported/hub.py";
  const char* published = std::getenv("HUB_MODEL");
  std::string model = published != nullptr ? published : "tiny";
};

TEST_F(HubExample, GivesAcceleratesLossesAndAModelThatTransformersOpens) {
  const std::string rate = published != nullptr ? "5e-5" : "1e-2";
  export_model();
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

TEST_F(HubExample, TrainsAnAdapterThatPeftOpens) {
  if (std::getenv("ACCEL_REFERENCES") == nullptr)
    GTEST_SKIP() << "needs the PEFT that ./dev test installs";
  export_model();
  for (const char* storage : {"no", "nf4"}) {
    const auto ours =
        run_here({command_path(), "launch", "--cpu", "--num_processes=2", "--project_dir=run",
                  "--quantize_frozen", storage, HUB_EXAMPLE, "--steps", "20", "--context", "32",
                  "--lora_rank", "8", "--learning_rate", published != nullptr ? "1e-3" : "2e-2"});
    const at::Tensor losses = losses_of(ours, "held-out loss \\w+: ");
    ASSERT_EQ(losses.numel(), 2);
    EXPECT_LT(losses[1].item<double>(), losses[0].item<double>() - 0.01);
    const at::Tensor theirs =
        losses_of(run_here({"python", helper, "open_adapter", model, "32", storage}));
    EXPECT_TRUE(close(losses, theirs, 2e-4));
    uintmax_t bytes = 0;
    for (const auto& entry :
         std::filesystem::recursive_directory_iterator(temp_dir() / "run/checkpoints"))
      bytes += entry.is_regular_file() ? entry.file_size() : 0;
    fmt::print("{}: {} to {}, and {} in PEFT. The checkpoint has {} bytes\n", storage,
               losses[0].item<double>(), losses[1].item<double>(), theirs[1].item<double>(), bytes);
    remove_all(temp_dir() / "run");
  }
}

}  // namespace
}  // namespace accel::tests
