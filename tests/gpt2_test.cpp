// The GPT-2 example, against transformers and Accelerate.
#include <fstream>
#include <nlohmann/json.hpp>
#include <regex>

#include "support/checks.hpp"

namespace accel::tests {
namespace {

class Gpt2 : public FileTest {
 protected:
  void SetUp() override {
    if (testing::run({"sh", "-c", "python -c 'import accelerate, transformers'"}).exit_code != 0) {
      GTEST_SKIP() << "needs Python's Accelerate and transformers";
    }
  }

  testing::RunResult python(std::vector<std::string> words) {
    words.insert(words.begin(), "python");
    return testing::run(words,
                        {.timeout = std::chrono::minutes(8),
                         .environment = {{"GLOO_SOCKET_IFNAME", "lo"}, {"HF_HUB_OFFLINE", "1"}},
                         .directory = temp_dir()});
  }

  // `words` has the launcher's flags, then the program, which is "gpt2", and its own.
  testing::RunResult finetune(const std::string& project, std::vector<std::string> words) {
    std::ranges::replace(words, std::string("gpt2"), std::string(GPT2_EXAMPLE));
    words.insert(words.begin(), {"--project_dir", project});
    return testing::launch(2, words, {.directory = temp_dir()});
  }

  // Each step's last value.
  std::vector<double> curve(const std::string& project, const std::string& name) {
    std::map<int64_t, double> values;
    const std::filesystem::directory_iterator run(temp_dir() / project / "logs/gpt2");
    std::ifstream file(run->path() / "metrics.jsonl");
    for (std::string text; std::getline(file, text);) {
      auto line = nlohmann::json::parse(text);
      if (line["values"].contains(name)) values[line["step"]] = line["values"][name];
    }
    std::vector<double> in_order;
    in_order.reserve(values.size());
    for (const auto& [step, value] : values) in_order.push_back(value);
    return in_order;
  }

  static std::vector<double> losses_in(const testing::RunResult& result) {
    EXPECT_TRUE(succeeded(result));
    const std::regex pattern("loss=([0-9.]+)");
    std::vector<double> losses;
    const std::string& text = result.output;
    for (std::sregex_iterator match(text.begin(), text.end(), pattern), end; match != end; ++match)
      losses.push_back(std::stod((*match)[1]));
    return losses;
  }

  static constexpr const char* peer = PROJECT_FOLDER "/benchmarks/peers/gpt2.py";
  static constexpr const char* helper = PROJECT_FOLDER "/tests/gpt2.py";
};

TEST_F(Gpt2, ThePublishedWeightsTrainAsUnderAccelerateAndLoadInTransformersAgain) {
  ACCEL_REQUIRE_SLOW();
  ASSERT_TRUE(succeeded(
      python({PROJECT_FOLDER "/examples/gpt2/prepare.py", PROJECT_FOLDER "/LICENSE", "data"})))
      << "Tests stay offline. Download the weights first: python tests/gpt2.py download";
  create_directories(temp_dir() / "peer/logs/gpt2/run");
  ASSERT_TRUE(succeeded(
      python({"-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0",
              "--local-addr=127.0.0.1", "--nproc-per-node=2", peer, "data", "11", "1", "16", "2",
              "peer/logs/gpt2/run/metrics.jsonl"})));
  const auto theirs = curve("peer", "train/loss");
  ASSERT_EQ(theirs.size(), 11U);
  ASSERT_TRUE(succeeded(finetune(
      "run",
      {"--sharding_strategy=FULL_SHARD", "--gradient_accumulation_steps=2", "gpt2", "--steps", "11",
       "--batch_size", "1", "--context", "16", "--dropout", "0", "--shuffle", "0"})));
  const auto ours = curve("run", "train/loss");
  EXPECT_TRUE(close(at::tensor(ours), at::tensor(theirs), 1e-3));

  // transformers' own loss: for the first window before training, and for the held-out rows after.
  const auto plain = losses_in(python({helper, "losses", "16"}));
  ASSERT_EQ(plain.size(), 2U);
  EXPECT_NEAR(ours.at(0), plain[0], 1e-4);
  EXPECT_NEAR(curve("run", "eval/loss").back(), plain[1], 1e-4);
  fmt::print("first loss off by {:.1e}, ten updates by {:.1e}, the export by {:.1e}\n",
             std::abs(ours[0] - plain[0]),
             (at::tensor(ours) - at::tensor(theirs)).abs().max().item<double>(),
             std::abs(curve("run", "eval/loss").back() - plain[1]));
}

TEST_F(Gpt2, APreemptedRunInBf16EndsAsAnUndisturbedOne) {
  EXPECT_TRUE(
      contains(finetune("none", {"gpt2"}).errors, {"data/model/config.json", "prepare.py"}));
  ASSERT_TRUE(succeeded(python({helper, "tiny"})));
  const std::vector<std::string> job{
      "--mixed_precision=bf16", "gpt2", "--steps", "300", "--context", "8"};
  ASSERT_TRUE(succeeded(finetune("whole", job)));

  std::vector<std::string> interrupted{helper,  "interrupt",         ACCEL_COMMAND,        "launch",
                                       "--cpu", "--num_processes=2", "--project_dir=parts"};
  interrupted.insert(interrupted.end(), job.begin(), job.end());
  std::ranges::replace(interrupted, std::string("gpt2"), std::string(GPT2_EXAMPLE));
  EXPECT_TRUE(contains(python(interrupted).output, {"stopped after step"}));
  EXPECT_TRUE(contains(finetune("parts", job).errors, {"resumed after step"}));
  EXPECT_EQ(curve("parts", "train/loss"), curve("whole", "train/loss"));
  EXPECT_EQ(read_file(temp_dir() / "parts/model/model.safetensors"),
            read_file(temp_dir() / "whole/model/model.safetensors"));
}

}  // namespace
}  // namespace accel::tests
