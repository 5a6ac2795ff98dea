#include <random>

#include "support/command.hpp"

namespace accel::tests {
namespace {

using Estimate = CommandTest;

std::string safetensors(std::string_view header, size_t data_bytes) {
  std::string file(8, '\0');
  file[0] = static_cast<char>(header.size() % 256);
  file[1] = static_cast<char>(header.size() / 256);
  return file.append(header).append(data_bytes, '\0');
}

constexpr std::string_view two_tensors =
    R"({"__metadata__":{"format":"pt"},"a":{"dtype":"BF16","shape":[16,64],"data_offsets":[0,2048]},)"
    R"("b":{"dtype":"F32","shape":[],"data_offsets":[2048,2052]}})";

TEST_F(Estimate, FollowsZerosFormulas) {
  const auto result = accel({"estimate-memory", "1073.741824M", "--num-processes=4"});
  EXPECT_TRUE(
      contains(result.output,
               {"NO_SHARD             4.0 GiB     4.0 GiB     8.0 GiB           -    16.0 GiB",
                "SHARD_GRAD_OP        4.0 GiB     1.0 GiB     2.0 GiB           -     7.0 GiB",
                "FULL_SHARD           1.0 GiB     1.0 GiB     2.0 GiB           -     4.0 GiB"}));
  EXPECT_TRUE(
      contains(accel({"estimate-memory", "1073741824", "--optimizer", "sgd", "--mixed_precision",
                      "bf16", "--amp_level", "o2"})
                   .output,
               {"SHARD_GRAD_OP        4.0 GiB     2.0 GiB           -           -     6.0 GiB"}));
}

TEST_F(Estimate, CountsEachTensorOfSafetensorsFilesOnce) {
  write("model/one.safetensors", safetensors(two_tensors, 2052));
  write("model/two.safetensors",
        safetensors(R"({"c":{"dtype":"U8","shape":[7],"data_offsets":[0,7]}})", 7));
  write("model/config.json", "{}");
  EXPECT_TRUE(contains(accel({"estimate-memory", "model/one.safetensors"}).output, {"1025 param"}));
  EXPECT_TRUE(contains(accel({"estimate-memory", "model", "model/two.safetensors"}).output,
                       {"1032 parameters", "16.0 KiB"}));
}

TEST_F(Estimate, NamesWhatIsWrongWithItsInput) {
  EXPECT_TRUE(rejected(accel({"estimate-memory"}), {"needs a count"}));
  EXPECT_TRUE(rejected(accel({"estimate-memory", "gpt2"}), {"gpt2 is neither"}));
  EXPECT_TRUE(rejected(accel({"estimate-memory", "."}), {"no .safetensors"}));
  EXPECT_TRUE(rejected(accel({"estimate-memory", "1B", "--optimiser", "x"}), {"mean --optimizer"}));
  EXPECT_TRUE(rejected(accel({"estimate-memory", "1B", "--num_processes", "0"}), {"from 1"}));
  EXPECT_TRUE(refuses([] { estimate_memory(-1); }, {"num_params", "-1"}));
  const Shown damaged{
      {safetensors(two_tensors, 2051), "at b, its offsets lie outside"},
      {"version https://git-lfs", "Git LFS pointer"},
      {"<html>Not found</html>", "announces a header"},
      {safetensors(std::string(100, '['), 0), "nested too deeply"},
      {safetensors(R"({"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}})",
                   0),
       "impossible size"}};
  for (const auto& [contents, reason] : damaged) {
    write("bad.safetensors", contents);
    EXPECT_TRUE(
        rejected(accel({"estimate-memory", "bad.safetensors"}), {"bad.safetensors", reason}));
  }
}

TEST_F(Estimate, SurvivesAnyChangeToAHeader) {
  std::mt19937 random(2);
  constexpr std::string_view letters = "{}[]\":,-.e0919 \xff";
  for (int round = 0; round < 60; ++round) {
    std::string file = safetensors(two_tensors, 2052);
    file[random() % (8 + two_tensors.size())] = letters[random() % letters.size()];
    write("changed.safetensors", file);
    const auto result = accel({"estimate-memory", "changed.safetensors"});
    ASSERT_TRUE(result.exit_code == 0 || rejected(result, {"cannot read changed.safetensors"}));
  }
}

}  // namespace
}  // namespace accel::tests
