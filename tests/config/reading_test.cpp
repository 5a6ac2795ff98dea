// How files are read, whatever their keys mean.
#include <random>

#include "support/command.hpp"

namespace accel::tests {
namespace {

using Reading = CommandTest;

constexpr std::string_view clean = R"(distributed_type: FSDP
mixed_precision: 'no'
num_processes: 4
use_cpu: true
fsdp_config:
  fsdp_sharding_strategy: NO_SHARD
)";

std::string with_line_ends(std::string_view end) {
  std::string text;
  for (const char letter : clean) text += letter == '\n' ? end : std::string_view(&letter, 1);
  return text;
}

std::string utf16(std::string_view text, std::endian order) {
  std::string bytes;
  for (const char letter : text) {
    bytes += order == std::endian::big ? std::string{0, letter} : std::string{letter, 0};
  }
  return bytes;
}

std::string repeated(std::string_view text, int times) {
  std::string result;
  for (int count = 0; count < times; ++count) result += text;
  return result;
}

TEST_F(Reading, AnyEncodingOrSpellingGivesWhatTheCleanFileDoes) {
  const Shown expected = settings_in(show(clean));
  ASSERT_EQ(expected.at("num_processes"), "4");
  const std::string windows = with_line_ends("\r\n");
  const Words files{
      "\xef\xbb\xbf" + windows,
      with_line_ends("\r"),
      "\xff\xfe" + utf16(windows, std::endian::little),
      "\xfe\xff" + utf16(windows, std::endian::big),
      utf16(clean, std::endian::little),
      utf16(utf16(windows, std::endian::little), std::endian::little),  // UTF-32.
      "---\n" + std::string(clean) +
          "num_processes: 4\nseed: ~\ngpu_ids:\ndynamo_config: {}\n---\n",
      R"({distributed_type: fsdp, mixed_precision: NO, num_processes: '4', use_cpu: 'On',
          fsdp_config: {sharding_strategy: 3}})",
      R"({<<: &base {num_processes: 9, use_cpu: yes}, num_processes: 4.0, mixed_precision: false,
          distributed_type: Fsdp, fsdp_config: {fsdp_sharding_strategy: no_shard}})",
      std::string("{\n\t") +
          R"("distributed_type": "FSDP", "mixed_precision":"no","num_processes":4,
          "use_cpu":true,"seed":null,"fsdp_config":{"fsdp_sharding_strategy":"NO_SHARD"}})"};
  for (const std::string& file : files) EXPECT_EQ(settings_in(show(file)), expected) << file;
}

TEST_F(Reading, GoesByTheKeysTypeAndNotByYamls) {
  EXPECT_TRUE(shows(show("distributed_type: NO\nmixed_precision: no\ngradient_clipping: 1e-4\n"
                         "main_process_ip: 1234\nrole: off\ngpu_ids: [0, 1]\nnum_processes: -1"),
                    {{"distributed_type", "NO"},
                     {"mixed_precision", "no"},
                     {"gradient_clipping", "0.0001"},
                     {"main_process_ip", "1234"},
                     {"role", "off"},
                     {"gpu_ids", "0,1"},
                     {"num_processes", "1"}}));
}

TEST_F(Reading, TakesJsonsEscapesForAnyCharacter) {
  EXPECT_TRUE(shows(show(R"({"role": "\u00e9\ud83d\ude00\/"})"), {{"role", "é😀/"}}));
}

TEST_F(Reading, NamesEveryMistakeWithItsLineAndTheNearestSpelling) {
  const auto result = show(R"(num_proceses: 2
mixed_precision: bf61
use_cpu: maybe
zero_stage: 2
num_machines: [1]
fsdp_config:
  fsdp_ofload_params: true
strategy:
  amp: on
  sharding:
    degre: 2
seed: 1
seed: 2
)");
  EXPECT_TRUE(rejected(
      result, {"config.yaml:1: num_proceses is not a known key. Did you mean num_processes?",
               "config.yaml:2: mixed_precision is 'bf61'", "Did you mean bf16?",
               "config.yaml:3: use_cpu is 'maybe', but must be true or false",
               "config.yaml:4: zero_stage is not a known key. It belongs under deepspeed_config",
               "config.yaml:5: num_machines is '[1]'",
               "config.yaml:7: fsdp_config.fsdp_ofload_params", "Did you mean fsdp_offload_params?",
               "config.yaml:9: strategy.amp is 'on'", "config.yaml:11: strategy.sharding.degre",
               "Did you mean degree?", "config.yaml:13: seed sets seed to 2, but config.yaml:12"}));
}

TEST_F(Reading, ExplainsAFileThatIsNoConfig) {
  EXPECT_TRUE(rejected(show("# nothing\n"), {"config.yaml is empty"}));
  EXPECT_TRUE(rejected(show("num_processes=2"), {"config.yaml:1", "key: value"}));
  EXPECT_TRUE(rejected(show("fsdp_config:\n\tversion: 1"), {"config.yaml:2", "not tabs"}));
  EXPECT_TRUE(rejected(show(utf16("fsdp_config:\r\n\tversion: 1", std::endian::little)),
                       {"config.yaml:2", "not tabs"}));
  const std::string hosts = write("hosts", "\xff\xfe" + utf16("a\r\n", std::endian::little));
  EXPECT_TRUE(
      rejected(accel({"launch", "--mpirun_hostfile", hosts, "true"}), {"hosts:1", "UTF-8"}));
  EXPECT_TRUE(rejected(show("seed:\xc2\xa0x\ndebug: true"), {"no-break space"}));
  EXPECT_TRUE(rejected(show("{\"seed\": 1,"), {"not valid YAML or JSON"}));
  EXPECT_TRUE(rejected(show("```yaml\nseed: 1\n```"), {"backticks"}));
  EXPECT_TRUE(rejected(show("// one\n{\n\"seed\": 1}"), {"JSON has no comments"}));
  EXPECT_TRUE(rejected(show("fsdp_config: {version: 2}"), {"needs a distributed_type"}));
  EXPECT_TRUE(rejected(show("seed: 1\n---\nseed: 2"), {"config.yaml:3", "second document"}));
  EXPECT_TRUE(rejected(show("seed: 1\n\x01"), {"config.yaml:2", "not a text file"}));
  EXPECT_TRUE(rejected(accel({"config", "show", "--config_file", "gone.yaml"}), {"gone.yaml"}));
  EXPECT_TRUE(rejected(accel({"config", "show", "--config_file", "."}), {"directory"}));
}

TEST_F(Reading, RefusesFilesThatAreTooLargeOrDeepOrBlownUp) {
  EXPECT_TRUE(rejected(show("seed: 1\n#" + std::string(size_t{1} << 20, 'x')), {"1 MiB"}));
  const auto nested = [](int depth) {
    return "additional_args: " + repeated("[", depth) + repeated("]", depth);
  };
  EXPECT_TRUE(succeeded(show(nested(31))));
  EXPECT_TRUE(rejected(show(nested(32)), {"more than 32 deep"}));
  EXPECT_TRUE(rejected(show(nested(100000)), {"more than 32 deep"}));
  std::string bomb = "a0: &a0 [x]\n";
  for (int level = 1; level < 12; ++level) {
    bomb +=
        fmt::format("a{0}: &a{0} [{1}]\n", level, repeated(fmt::format("*a{}, ", level - 1), 9));
  }
  EXPECT_TRUE(rejected(show(bomb), {"aliases are expanded"}));
  EXPECT_TRUE(rejected(show("additional_args: &a [*a]"), {"alias stands inside"}));
}

TEST_F(Reading, ADamagedFileIsReadOrRefusedByName) {
  std::mt19937 random(6);
  constexpr std::string_view letters = "{}[],:&*!|>'\"%@`#-? \n\t\\0a\xff";
  for (int trial = 0; trial < 150; ++trial) {
    std::string text(clean);
    for (int edit = 0; edit <= trial % 4; ++edit) {
      text.replace(random() % text.size(), random() % 3, 1, letters[random() % letters.size()]);
    }
    const auto result = show(text);
    ASSERT_TRUE(result.exit_code == 0 || rejected(result, {"config.yaml"}))
        << text << result.errors;
  }
}

TEST_F(Reading, WhatIsShownReadsBackTheSame) {
  const auto first = show(fmt::format("{}{}", clean,
                                      "role: 'a: \"b\" \\ #c'\ngradient_clipping: 1e-7\n"
                                      "strategy: {gradient_merge: {enable: true, k_steps: 3}}"));
  ASSERT_TRUE(shows(first, {{"gradient_accumulation_steps", "3"}}));
  EXPECT_EQ(settings_in(show(first.output)), settings_in(first));
}

}  // namespace
}  // namespace accel::tests
