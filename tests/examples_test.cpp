#include <regex>

#include "support/checks.hpp"

namespace accel::tests {
namespace {

using Examples = FileTest;

std::vector<double> figures(const std::string& output, const std::string& label) {
  const std::regex pattern(label + "([0-9.]+)");
  std::vector<double> values;
  for (std::sregex_iterator match(output.begin(), output.end(), pattern), end; match != end;
       ++match) {
    values.push_back(std::stod((*match)[1]));
  }
  return values;
}

std::string idx_file(const at::Tensor& bytes) {
  std::string file{0, 0, 8, static_cast<char>(bytes.dim())};
  for (const int64_t size : bytes.sizes()) {
    for (const int shift : {24, 16, 8, 0}) file += static_cast<char>(size >> shift);
  }
  return file.append(static_cast<const char*>(bytes.data_ptr()), bytes.nbytes());
}

TEST_F(Examples, TheGptLearnsTheTextThatItIsGiven) {
  std::string text;
  for (int line = 0; line < 40; ++line) text += "the quick brown fox jumps over the lazy dog. ";
  const auto result =
      testing::launch(2, {GPT_EXAMPLE, "--steps", "80", "--data", write("fox.txt", text)});
  ASSERT_TRUE(succeeded(result));
  const auto losses = figures(result.errors, "loss ");
  ASSERT_GE(losses.size(), 10U);
  EXPECT_LT(losses.back(), losses.front() / 4);
  EXPECT_TRUE(contains(result.output, {"2 ranks", "Sample:", "lazy dog"}));
  EXPECT_EQ(std::ranges::count(result.errors, '\n'), losses.size()) << result.errors;
}

TEST_F(Examples, TheGptNamesAFileThatIsTooShort) {
  const auto result = testing::run({GPT_EXAMPLE, "--data", write("short.txt", "abc")});
  EXPECT_EQ(result.exit_code, 1);
  EXPECT_TRUE(contains(result.errors, {"short.txt has 3 bytes"}));
}

TEST_F(Examples, TheParallelGptPrintsTheSameLossesOnAnyMesh) {
  const auto alone = figures(testing::run({PARALLEL_GPT_EXAMPLE}).output, "loss ");
  ASSERT_EQ(alone.size(), 4U);
  EXPECT_LT(alone.back(), alone.front() / 2);
  const auto result = testing::launch(
      4, {"--use_megatron_lm", "--megatron_lm_tp_degree=2", "--megatron_lm_pp_degree=2",
          "--megatron_lm_sequence_parallelism=true", "--transport=store", PARALLEL_GPT_EXAMPLE});
  ASSERT_TRUE(succeeded(result));
  EXPECT_TRUE(close(at::tensor(figures(result.output, "loss ")), at::tensor(alone), 1e-3));
}

#ifdef SURROGATE_EXAMPLE
TEST_F(Examples, ASimulationThatOwnsMpiTrainsOnHalfOfItsRanks) {
  const auto result = testing::launch(4, {SURROGATE_EXAMPLE});
  ASSERT_TRUE(succeeded(result));
  const auto losses = figures(result.output, "loss ");
  ASSERT_EQ(losses.size(), 2U);
  EXPECT_LT(losses[1], losses[0] / 100);
}
#endif

TEST_F(Examples, FashionMnistReadsUnzippedFilesAndRefusesACutOne) {
  const auto labels = at::arange(301).remainder(10);
  const auto images = at::one_hot(labels, 28).mul(255).unsqueeze(2).repeat({1, 1, 28});
  for (const std::string split : {"train", "t10k"}) {
    write(split + "-images-idx3-ubyte", idx_file(images.to(at::kByte)));
    write(split + "-labels-idx1-ubyte", idx_file(labels.to(at::kByte)));
  }
  const auto result = testing::launch(2, {FASHION_MNIST_EXAMPLE, "--data", temp_dir()});
  EXPECT_TRUE(contains(result.output, {"images=301 accuracy=100.00"})) << result.errors;

  resize_file(temp_dir() / "t10k-labels-idx1-ubyte", 100);
  EXPECT_TRUE(contains(testing::run({FASHION_MNIST_EXAMPLE, "--data", temp_dir()}).errors,
                       {"t10k-labels-idx1-ubyte"}));
}

TEST_F(Examples, FashionMnistReachesItsAccuracyOnExactly10000Images) {
  if (!std::filesystem::exists("/usr/share/datasets/fashion-mnist")) {
    GTEST_SKIP() << "needs Debian's dataset-fashion-mnist";
  }
  const auto result = testing::launch(2, {FASHION_MNIST_EXAMPLE});
  ASSERT_TRUE(succeeded(result));
  EXPECT_EQ(figures(result.output, "images="), std::vector{10000.0});
  EXPECT_GE(figures(result.output, "accuracy=").at(0), 87.7);
}

}  // namespace
}  // namespace accel::tests
