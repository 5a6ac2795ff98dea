// A config means to accel what it means to the installed Accelerate.
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "support/command.hpp"

namespace accel::tests {
namespace {

class AgainstAccelerate : public CommandTest {
 protected:
  void add_yaml(const std::string& contents, Words flags = {}) {
    const std::string name = fmt::format("case{}.yaml", cases.size());
    write(name, contents);
    flags.insert(flags.end(), {"--config_file", name});
    cases.push_back(std::move(flags));
  }

  void add_section(std::string_view type, std::string_view section, std::string_view keys,
                   Words flags = {}) {
    add_yaml(fmt::format("distributed_type: {}\nnum_processes: 4\n{}: {{{}}}", type, section, keys),
             std::move(flags));
  }

  void add_json(std::string_view contents, Words flags = {}) {
    const std::string name = fmt::format("case{}.json", cases.size());
    write(name, fmt::format("{{{}}}", contents));
    flags.insert(flags.end(),
                 {"--use_deepspeed", "--num_processes", "2", "--deepspeed_config_file", name});
    cases.push_back(std::move(flags));
  }

  void add_plain_files() {
    write("hosts", "a\nb\n");
    for (const char* rest :
         {"", "num_processes: 4", "gpu_ids: '0,1'", "fp16: true", "mixed_precision: bf16",
          "debug: true", "fp16: true\nmixed_precision: 'no'", "fsdp_config: {offload_params: true}",
          "deepspeed_config: {zero_stage: 3, gradient_clipping: 2.0}",
          "num_machines: 2\nnum_processes: 4\nmpirun_config: {mpirun_hostfile: hosts}"}) {
      add_yaml(fmt::format("distributed_type: 'NO'\nmain_process_ip: a\nmain_process_port: 1\n{}",
                           rest));
    }
  }

  void add_written_files() {
    ASSERT_TRUE(succeeded(accel({"config", "default", "--config_file", "new/one.yaml"})));
    cases.push_back({"--config_file", "new/one.yaml"});
    for (const char* name : {"two.yaml", "two.json"}) {
      ASSERT_TRUE(succeeded(accel({"config", "--config_file", name}, {}, "2\nhosts\n6\nno\n")));
      cases.push_back(
          {"--config_file", name, "--main_process_ip", "a", "--main_process_port", "1"});
    }
  }

  void add_fsdp_and_megatron() {
    for (const char* keys :
         {"", "fsdp_sharding_strategy: 2", "sharding_strategy: hybrid_shard",
          "fsdp_reshard_after_forward: false",
          "fsdp_sharding_strategy: NO_SHARD, fsdp_reshard_after_forward: FULL_SHARD",
          "fsdp_version: 2", "fsdp_version: 2, fsdp_sharding_strategy: NO_SHARD",
          "fsdp_version: 2, fsdp_reshard_after_forward: false, fsdp_state_dict_type: 1",
          "fsdp_activation_checkpointing: false", "fsdp_activation_checkpointing: true",
          "fsdp_offload_params: true, fsdp_ignored_modules: head",
          "fsdp_state_dict_type: SHARDED_STATE_DICT"}) {
      add_section("FSDP", "fsdp_config", keys);
    }
    add_section("FSDP", "fsdp_config", "fsdp_sharding_strategy: 1",
                {"--fsdp_sharding_strategy", "NO_SHARD", "--num_processes", "3"});
    add_section("FSDP", "fsdp_config: {fsdp_version: 2}\nparallelism_config",
                "parallelism_config_dp_shard_size: 2, parallelism_config_tp_size: 2");
    for (const char* keys :
         {"", "megatron_lm_tp_degree: 2, megatron_lm_sequence_parallelism: true",
          "megatron_lm_pp_degree: 2, megatron_lm_recompute_activations: false",
          "megatron_lm_gradient_clipping: 0.5, megatron_lm_use_distributed_optimizer: true"}) {
      add_section("MEGATRON_LM", "megatron_lm_config", keys);
    }
  }

  void add_deepspeed() {
    for (const char* keys :
         {"", "zero_stage: 0", "zero_stage: 1, gradient_clipping: auto", "gradient_clipping: 0",
          "gradient_clipping: 0.5, gradient_accumulation_steps: 4",
          "gradient_accumulation_steps: auto", "deepspeed_config_file: none",
          "zero_stage: 3, offload_optimizer_device: cpu, offload_param_device: cpu",
          "deepspeed_hostfile: gone, deepspeed_exclusion_filter: b"}) {
      add_section("DEEPSPEED", "deepspeed_config", keys);
    }
    add_section("DEEPSPEED", "mixed_precision: fp16\ndeepspeed_config", "");
    add_json(R"("zero_optimization": {})");
    add_json(R"("zero_optimization": {"stage": 3}, "bf16": {"enabled": true}, "_why": "speed")");
    add_json(R"("zero_optimization": {}, "fp16": {"enabled": true, "initial_scale_power": 9},
                "gradient_clipping": 0.25, "gradient_accumulation_steps": 3)");
    add_json(R"("zero_optimization": {}, "fp16": {"enabled": "auto", "loss_scale": 64})",
             {"--mixed_precision", "fp16"});
    const std::string automatic = R"(
        "zero_optimization": {"stage": "auto", "offload_optimizer": {"device": "auto"}},
        "fp16": {"enabled": "auto", "hysteresis": 3}, "bf16": {"enabled": "auto"},
        "gradient_clipping": "auto", "gradient_accumulation_steps": "auto",
        "train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto")";
    add_json(automatic);
    add_json(automatic, {"--mixed_precision", "fp16", "--zero_stage", "1"});
    add_json(automatic,
             {"--mixed_precision", "bf16", "--gradient_clipping", "0",
              "--gradient_accumulation_steps", "2", "--offload_optimizer_device", "cpu"});
    write("named.json", '{' + automatic + '}');
    add_section("DEEPSPEED", "deepspeed_config", "deepspeed_config_file: named.json");
  }

  std::vector<Words> cases;
};

TEST_F(AgainstAccelerate, FilesAndFlagsMeanTheSame) {
  add_plain_files();
  add_written_files();
  add_fsdp_and_megatron();
  add_deepspeed();
  write("cases.json", nlohmann::json(cases).dump());
  const auto python = run({"sh", "-c", R"(command -v python || exit 77; exec python "$0")",
                           PROJECT_FOLDER "/tests/config/accelerate_meanings.py"});
  if (python.exit_code == 77) GTEST_SKIP() << "needs Python's Accelerate";
  ASSERT_TRUE(succeeded(python));
  auto meanings =
      nlohmann::json::parse(read_file(temp_dir() / "meanings.json")).get<std::vector<Shown>>();
  ASSERT_EQ(meanings.size(), cases.size());

  for (size_t index = 0; index < cases.size(); ++index) {
    SCOPED_TRACE(fmt::format("{}\n{}", fmt::join(cases[index], " "),
                             read_file(temp_dir() / fmt::format("case{}.yaml", index))));
    const auto with_flags = [&](Words words, const Words& rest) {
      words.insert(words.end(), cases[index].begin(), cases[index].end());
      words.insert(words.end(), rest.begin(), rest.end());
      return accel(words);
    };
    const std::string ranks = meanings[index].extract("ranks").mapped();
    EXPECT_TRUE(shows(with_flags({"config", "show"}, {}), meanings[index]));
    const auto plan = with_flags({"launch", "--dry_run"}, {"./train"});
    if (ACCEL_HAS_MPI == 0 && contains(plan.errors, {"built with Open MPI"})) continue;
    EXPECT_TRUE(contains(plan.output, {fmt::format("On {} rank(s)", ranks)})) << plan.errors;
  }
}

}  // namespace
}  // namespace accel::tests
