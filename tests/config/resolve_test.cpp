// How sources combine, and what other tools' keys mean.
#include <set>

#include "base/build.hpp"
#include "config/settings.hpp"
#include "config/values.hpp"
#include "support/command.hpp"

namespace accel::tests {
namespace {

using Resolving = CommandTest;

TEST(Schema, GivesEachKeyOneFateAndAValidDefault) {
  std::set<std::string> ids;
  for (const detail::Key& key : detail::all_keys()) {
    const detail::Row& row = *key.row;
    const std::array fates{row.meaning, row.target, row.refused.empty() ? row.lacks : ""};
    EXPECT_EQ(std::ranges::count(fates, std::string_view()), 2) << key.id;
    EXPECT_TRUE(ids.insert(key.id).second) << key.id;
    EXPECT_EQ(read_value(key, key.fallback).text, key.fallback) << key.id;
    if (row.target.empty()) continue;
    for (const std::string& choice : choices_of(row)) {
      EXPECT_EQ(read_value(detail::key_named(row.target), translate(row, choice)).problem, "");
    }
  }
}

TEST_F(Resolving, TheReferencePageIsWhatTheSchemaPrints) {
  EXPECT_EQ(accel({"config", "keys"}).output, read_file(PROJECT_FOLDER "/docs/config-keys.md"))
      << "run: ./dev exec accel config keys > docs/config-keys.md";
}

TEST_F(Resolving, OnlyWhatWasSetOverrides) {
  const std::string file = "num_processes: 3\nenable_cpu_affinity: true\ntimeout: 5\nseed: 1";
  EXPECT_TRUE(shows(show(file, {"--num-processes=9", "--num_processes", "1", "--timeout", "1800"},
                         {{"ACCEL_SEED", "7"}, {"ACCEL_BUCKET_CAP_MB", "2"}}),
                    {{"num_processes", "1"},
                     {"timeout", "1800"},
                     {"enable_cpu_affinity", "true"},
                     {"seed", "1"},
                     {"bucket_cap_mb", "2"}}));
}

TEST(Settings, CodeBeatsTheLauncherAndAnUnsetFieldDoesNot) {
  const detail::Environment launcher{{"ACCEL_GRADIENT_ACCUMULATION_STEPS", "4"},
                                     {"ACCEL_TRANSPORT", "MPI"},
                                     {"ACCEL_SYNC_WITH_DATALOADER", "off"}};
  const auto settings = detail::resolve_settings({.gradient_accumulation_steps = 1}, launcher);
  EXPECT_EQ(settings.gradient_accumulation_steps, 1);
  EXPECT_EQ(settings.transport, Transport::Mpi);
  EXPECT_FALSE(settings.sync_with_dataloader);
  EXPECT_TRUE(settings.broadcast_buffers);
}

TEST(Settings, RefuseBadValuesAndWhatAccelLacks) {
  using detail::resolve_settings;
  EXPECT_TRUE(refuses([] { resolve_settings({.gradient_accumulation_steps = 0}, {}); },
                      {"the option gradient_accumulation_steps is '0'"}));
  EXPECT_TRUE(
      refuses([] { resolve_settings({}, {{"ACCEL_TIMEOUT", "soon"}}); }, {"ACCEL_TIMEOUT"}));
  EXPECT_TRUE(refuses([] { resolve_settings({.amp_level = AmpLevel::O2}, {}); },
                      {"o2, which needs mixed_precision"}));
  EXPECT_TRUE(
      refuses([] { resolve_settings({}, {{"ACCEL_CP_SIZE", "2"}, {"ACCEL_SP_SIZE", "2"}}); },
              {"ACCEL_CP_SIZE and ACCEL_SP_SIZE"}));
}

TEST_F(Resolving, FindsAcceleratesDefaultFileUnlessToldNotTo) {
  write(".cache/huggingface/accelerate/default_config.yaml", "seed: 1");
  write("xdg/huggingface/accelerate/default_config.yaml", "seed: 2");
  write("hf/accelerate/default_config.yaml", "seed: 3");
  const Words words{"config", "show"};
  EXPECT_TRUE(shows(accel(words), {{"seed", "1"}}));
  EXPECT_TRUE(shows(accel(words, {{"XDG_CACHE_HOME", "xdg"}}), {{"seed", "2"}}));
  EXPECT_TRUE(
      shows(accel(words, {{"XDG_CACHE_HOME", "xdg"}, {"HF_HOME", "~/hf"}}), {{"seed", "3"}}));
  EXPECT_TRUE(shows(accel({"config", "show", "--cpu"}), {{"seed", "null"}}));
  EXPECT_TRUE(shows(accel({"config", "show", "--no-default-config"}), {{"seed", "null"}}));
}

TEST_F(Resolving, ReadsLegacyKeys) {
  EXPECT_TRUE(shows(show("fp16: true\ndynamo_backend: 'NO'\nipex_config: {ipex: false}\n"
                         "distributed_type: TPU"),
                    {{"mixed_precision", "fp16"}, {"distributed_type", "XLA"}}));
  EXPECT_TRUE(shows(show("fp16: true\nmixed_precision: bf16"), {{"mixed_precision", "bf16"}}));
}

TEST_F(Resolving, CompilesWhereAccelerateOrPaddleWould) {
  for (const char* text :
       {"dynamo_config: {dynamo_backend: INDUCTOR, dynamo_mode: default}",
        "dynamo_config: {backend: cudagraphs, mode: reduce-overhead}",
        "dynamo_config: {dynamo_backend: inductor, dynamo_mode: max-autotune}",
        "dynamo_backend: INDUCTOR",
        "strategy: {fused_passes: {enable: true, fused_passes_list: [fuse_adamw]}}",
        "strategy: {fused_linear_promotion: {enable: true}, fused_passes: {enable: false}}"})
    EXPECT_TRUE(shows(show(text), {{"compile", "true"}})) << text;
  EXPECT_TRUE(shows(show("dynamo_config: {dynamo_backend: EAGER}"), {{"compile", "false"}}));
  EXPECT_TRUE(
      shows(accel({"config", "show", "--dynamo_backend", "inductor"}), {{"compile", "true"}}));
}

TEST_F(Resolving, TranslatesBothVersionsOfFsdp) {
  const Shown strategies{{"", "FULL_SHARD"},
                         {"sharding_strategy: 2", "SHARD_GRAD_OP"},
                         {"reshard_after_forward: HYBRID_SHARD", "HYBRID_SHARD"},
                         {"sharding_strategy: 3, reshard_after_forward: true", "NO_SHARD"},
                         {"version: 2, sharding_strategy: 3", "FULL_SHARD"},
                         {"fsdp_version: 2, fsdp_reshard_after_forward: false", "SHARD_GRAD_OP"}};
  for (const auto& [keys, strategy] : strategies) {
    EXPECT_TRUE(shows(show("distributed_type: FSDP\nfsdp_config: {" + keys + "}"),
                      {{"sharding_strategy", strategy}}))
        << keys;
  }
}

TEST_F(Resolving, TranslatesHowFsdpWraps) {
  EXPECT_TRUE(shows(show("distributed_type: FSDP\nfsdp_config: {fsdp_backward_prefetch: 2,\n"
                         "  fsdp_auto_wrap_policy: size_based_wrap, fsdp_min_num_params: 2000}"),
                    {{"backward_prefetch", "BACKWARD_POST"},
                     {"auto_wrap_policy", "SIZE_BASED_WRAP"},
                     {"min_num_params", "2000"},
                     {"forward_prefetch", "null"}}));
  EXPECT_TRUE(rejected(show("ignored_modules: 'head('"), {"head(", "a regular expression"}));
}

TEST(Settings, ChooseTheShardAxisOrSayWhyNoneFits) {
  using enum ShardingStrategy;
  const auto size = [](const Options& options, const Numbers& hosts = {0, 0, 0, 3, 3, 3}) {
    return detail::choose_mesh(detail::resolve_settings(options, {}).sharding, {}, hosts)[2];
  };
  EXPECT_EQ(size({}), 1);
  EXPECT_EQ(size({.sharding_strategy = SHARD_OPTIMIZER}), 6);
  EXPECT_EQ(size({.sharding_strategy = HYBRID_SHARD}), 3);
  EXPECT_EQ(size({.dp_shard_size = 2}), 2);
  EXPECT_EQ(size({.sharding_strategy = FULL_SHARD, .dp_replicate_size = 2}), 3);
  EXPECT_TRUE(refuses([&] { size({.dp_shard_size = 4}); },
                      {"4, which does not divide", "6 data-parallel rank"}));
  EXPECT_TRUE(refuses([&] { size({.dp_replicate_size = 2}); }, {"2 x dp_shard_size 1"}));
  EXPECT_TRUE(
      refuses([&] { size({.sharding_strategy = NO_SHARD, .dp_shard_size = 2}); }, {"is NO_SHARD"}));
  EXPECT_TRUE(refuses([&] { size({.sharding_strategy = HYBRID_SHARD}, {0, 0, 2}); }, {"hosts"}));
}

TEST_F(Resolving, TranslatesDeepSpeedInlineAndFromJson) {
  const std::string start = "distributed_type: DEEPSPEED\ndeepspeed_config:\n";
  EXPECT_TRUE(shows(show(start + "  gradient_accumulation_steps: 4\n  gradient_clipping: auto\n" +
                         "  offload_optimizer_device: cpu"),
                    {{"sharding_strategy", "SHARD_GRAD_OP"},
                     {"gradient_accumulation_steps", "4"},
                     {"gradient_clipping", "1"},
                     {"offload_optimizer", "true"}}));

  write("deep/ds.json", R"({"bf16": {"enabled": true}, "fp16": {"enabled": "auto"},
      "gradient_clipping": 0.5, "optimizer": {"type": "Adam", "params": {"lr": "auto"}}})");
  write("deep/run.yaml", start + "  deepspeed_config_file: ds.json");
  const Words words{"config", "show", "--config_file", "deep/run.yaml"};
  const auto beside = accel(words);
  EXPECT_TRUE(shows(beside, {{"sharding_strategy", "NO_SHARD"},
                             {"mixed_precision", "bf16"},
                             {"gradient_clipping", "0.5"}}));
  EXPECT_EQ(accel({"launch", "--config_file", "deep/run.yaml", "--num_processes", "1", "printenv",
                   "ACCEL_DEEPSPEED_JSON_OPTIMIZER_TYPE"})
                .output,
            "Adam\n");

  write("ds.json", R"({"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}})");
  EXPECT_TRUE(
      shows(accel(words), {{"sharding_strategy", "FULL_SHARD"}, {"offload_params", "true"}}));
  EXPECT_TRUE(rejected(show(start + "  deepspeed_config_file: ds.json\n  zero_stage: 1"),
                       {"ds.json:1", "FULL_SHARD", "config.yaml:4", "SHARD_OPTIMIZER"}));
  write("ds.json", R"({"zero_optimization": {"stag": 3}})");
  EXPECT_TRUE(rejected(accel(words), {"ds.json:1: zero_optimization.stag", "mean stage?"}));
}

TEST_F(Resolving, AcceptsWhatDeepSpeedSkipsOrHasSwitchedOff) {
  const auto launch = [&](std::string_view keys) {
    write("ds.json", fmt::format("{{{}}}", keys));
    return accel({"launch", "--deepspeed_config_file", "ds.json", "true"});
  };
  const auto result = launch(R"("owner": "me", "amp": {"enabled": "auto", "opt_level": "auto"},
      "compression_training": {"head_pruning": {"shared_parameters": {"enabled": false}}},
      "tensor_parallel": {"autotp_size": 1}, "communication_data_type": "bf16",
      "zero_optimization": {"stage": 3, "_comment": "big", "max_reuse_distance": 1e9})");
  EXPECT_TRUE(succeeded(result));
  EXPECT_TRUE(contains(result.errors, {"ds.json:1: owner is ignored", "max_reuse_distance is",
                                       "ds.json has no gradient_clipping"}));
  const Shown refused{
      {R"(/* less */ "gradient_clipping": 2)", "JSON has no comments"},
      {R"("gradient_cliping": 2)", "Did you mean gradient_clipping?"},
      {R"("compression_training": {"a": {"b": {"enabled": true}}})", "compression_training is"},
      {R"("tensor_parallel": {"autotp_size": 2})", "tensor_parallel is"},
      {R"("scheduler": {"type": "OneCycle"})", "accel::LambdaLR"},
      {R"("zero_optimization": {"offload_optimizer": {"device": "cpu"}})", "nothing is sharded"}};
  for (const auto& [keys, words] : refused)
    EXPECT_TRUE(rejected(launch(keys), {"ds.json:1", words}));

  write("ds.json", R"({"torch_autocast": {"enabled": true, "dtype": "bfloat16"}})");
  EXPECT_TRUE(
      shows(show("{}", {"--deepspeed_config_file", "ds.json"}), {{"mixed_precision", "bf16"}}));
  EXPECT_TRUE(shows(show("distributed_type: DEEPSPEED\ndeepspeed_config: {gradient_clipping: none,"
                         " deepspeed_moe_layer_cls_names: Gate}"),
                    {{"gradient_clipping", "0"}}));
}

TEST_F(Resolving, UsesDeepSpeedsHostfileOnlyToReachOtherMachines) {
  const auto with = [&](const std::string& machines, const std::string& launcher) {
    return settings_in(
        show(fmt::format("distributed_type: DEEPSPEED\nnum_machines: {}\ndeepspeed_config:\n"
                         "  {{deepspeed_hostfile: hosts, deepspeed_multinode_launcher: {}}}",
                         machines, launcher)))["mpirun_config.mpirun_hostfile"];
  };
  EXPECT_EQ(with("2", "pdsh"), "hosts");
  EXPECT_EQ(with("2", "standard"), "");
  EXPECT_EQ(with("1", "pdsh"), "");
}

TEST(Settings, RefuseAPatternThatIsNestedTooDeeplyOrTooLong) {
  const auto resolves = [](const std::string& pattern) {
    return detail::resolve_settings({.ignored_modules = pattern}, {})
        .sharding.units.ignored_modules;
  };
  const auto nested = [](size_t depth) {
    return std::string(depth, '(') + 'a' + std::string(depth, ')');
  };
  for (const std::string& pattern : {nested(200), std::string(R"(blocks\.\d{1,3}|[{(]x{2})")}) {
    EXPECT_EQ(resolves(pattern), pattern);
  }
  EXPECT_TRUE(refuses([&] { resolves(nested(30000)); }, {"a regular expression", "nested"}));
  EXPECT_TRUE(refuses([&] { resolves(nested(200000)); }, {"longer than 64 KiB"}));
}

TEST_F(Resolving, TranslatesMegatronAndParallelismSizes) {
  EXPECT_TRUE(shows(show("distributed_type: MEGATRON_LM\nmegatron_lm_config:\n"
                         "  megatron_lm_tp_degree: 2\n  megatron_lm_num_micro_batches: 3"),
                    {{"tp_size", "2"}, {"num_micro_batches", "3"}, {"gradient_clipping", "1"}}));
  EXPECT_TRUE(shows(show("parallelism_config: {parallelism_config_dp_shard_size: 4}"),
                    {{"dp_shard_size", "4"}}));
}

TEST_F(Resolving, TranslatesAPaddleStrategyWithPaddlesDefaults) {
  EXPECT_TRUE(shows(show(R"(strategy:
  seed: 5
  amp: {enable: true}
  sharding: {enable: true}
  recompute: {enable: true}
  gradient_merge: {k_steps: 4}
  pipeline: {enable: true, pp_degree: 2}
  dp_optimization: {enable: true})"),
                    {{"seed", "5"},
                     {"mixed_precision", "fp16"},
                     {"sharding_strategy", "SHARD_OPTIMIZER"},
                     {"dp_shard_size", "8"},
                     {"activation_checkpointing", "true"},
                     {"gradient_accumulation_steps", "1"},
                     {"pp_size", "2"},
                     {"bucket_cap_mb", "32"},
                     {"overlap_communication", "true"}}));
  EXPECT_TRUE(shows(show(R"(strategy:
  pipeline: {enable: true, pp_degree: 2, vpp_degree: 3, schedule_mode: VPP, accumulate_steps: 8}
  mp_optimization: {replace_with_c_embedding: false, replace_with_parallel_cross_entropy: false}
  sp_optimization: {enable: true})"),
                    {{"vpp_size", "3"},
                     {"pipeline_schedule", "VPP"},
                     {"num_micro_batches", "8"},
                     {"vocab_parallel_embedding", "false"},
                     {"vocab_parallel_loss", "false"},
                     {"sequence_parallel", "true"}}));
  write("paddle.json", R"({"seed": "None", "gradient_merge": {"enable": true, "k_steps": 4}})");
  EXPECT_TRUE(shows(show("gradient_accumulation_steps: 2", {"--strategy_file", "paddle.json"}),
                    {{"gradient_accumulation_steps", "4"}, {"seed", "null"}}));
}

TEST_F(Resolving, TranslatesPrecisionAndRecomputation) {
  EXPECT_TRUE(shows(show("strategy: {amp: {enable: true, level: O2, incr_ratio: 3},\n"
                         "  recompute: {enable: true, no_recompute_segments: [0, 2]}}"),
                    {{"amp_level", "o2"},
                     {"scaler_init_scale", "32768"},
                     {"scaler_growth_factor", "3"},
                     {"scaler_growth_interval", "1000"},
                     {"scaler_backoff_factor", "0.8"},
                     {"scaler_backoff_interval", "2"}}));
  const std::string deepspeed =
      "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}";
  write("ds.json", R"({"fp16": {"enabled": true, "loss_scale": 0, "initial_scale_power": 5}})");
  EXPECT_TRUE(shows(show(deepspeed), {{"scaler_init_scale", "32"}, {"scaler_dynamic", "true"}}));
  write("ds.json", R"({"fp16": {"enabled": true, "loss_scale": 100, "initial_scale_power": 5}})");
  EXPECT_TRUE(shows(show(deepspeed), {{"scaler_init_scale", "100"}, {"scaler_dynamic", "false"}}));

  const std::string fsdp = "distributed_type: FSDP\nfsdp_config: ";
  EXPECT_TRUE(shows(show(fsdp + "{}"), {{"activation_checkpointing", "null"}}));
  EXPECT_TRUE(shows(show(fsdp + "{fsdp_activation_checkpointing: false}"),
                    {{"activation_checkpointing", "null"}}));
  EXPECT_TRUE(rejected(show("strategy: {amp: {enable: true, decr_ratio: 2}}"),
                       {"strategy.amp.decr_ratio", "below 1"}));
  EXPECT_TRUE(rejected(show("no_recompute_segments: [1, -2]"), {"1,-2", "whole numbers"}));
}

TEST_F(Resolving, OnlyChecksTheSpellingOfASectionThatIsNotInUse) {
  const auto result = show(
      "distributed_type: 'NO'\nfsdp_config: {offload_params: true}\n"
      "deepspeed_config: {deepspeed_config_file: not/there}");
  EXPECT_TRUE(shows(result, {{"offload_params", "false"}, {"sharding_strategy", "NO_SHARD"}}));
  EXPECT_TRUE(contains(result.errors, {"only if distributed_type is FSDP"}));
}

TEST_F(Resolving, NamesBothSidesOfAContradiction) {
  write("ds.json", R"({"bf16": {"enabled": false}})");
  EXPECT_TRUE(rejected(show("mixed_precision: bf16", {"--deepspeed_config_file", "ds.json"}),
                       {"ds.json:1: bf16.enabled is false", "config.yaml:1"}));
  EXPECT_TRUE(rejected(show("num_machines: 2\nmachine_rank: 2"), {"numbered from 0"}));
  EXPECT_TRUE(rejected(show("num_machines: 2\nnum_processes: 1"), {"each machine needs a rank"}));
  EXPECT_TRUE(rejected(show("{}", {"--use_fsdp", "--use_deepspeed"}), {"--use_fsdp", "DEEPSPEED"}));
  EXPECT_TRUE(rejected(show("{}", {"--cpu", "--multi_gpu"}), {"--cpu contradicts --multi_gpu"}));
}

TEST_F(Resolving, TranslatesPaddlesPrecisionAndGradientKeys) {
  EXPECT_TRUE(
      shows(show("strategy: {gradient_scale: false, gradient_merge: {enable: true, avg: false},\n"
                 "  qat: {enable: true, weight_bits: 4, not_quant_pattern: [head]},\n"
                 "  amp: {enable: true, level: O3, use_fp16_guard: true, use_promote: false}}"),
            {{"sum_over_ranks", "true"},
             {"sum_over_micro_batches", "true"},
             {"qat", "true"},
             {"qat_weight_bits", "4"},
             {"amp_level", "o3"},
             {"amp_guard", "true"},
             {"amp_promote", "false"}}));
  const auto settings = detail::resolve_settings(
      {.mixed_precision = PrecisionType::FP8},
      {{"ACCEL_FP8_CONFIG_MARGIN", "2"},
       {"ACCEL_FP8_CONFIG_OVERRIDE_LINEAR_PRECISION", "(false, False, true)"}});
  EXPECT_EQ(settings.fp8.margin, 2);
  EXPECT_EQ(settings.fp8.keeps_16_bits, (std::array{false, false, true}));
}

TEST_F(Resolving, ShowsWhatItRefusesToLaunch) {
  const Shown lacks{
      {"distributed_type: XLA", "distributed_type is XLA"},
      {"{distributed_type: MEGATRON_LM, megatron_lm_config: {hidden_dropout: 0.1}}",
       "Choose that in the program"},
      {"{distributed_type: MEGATRON_LM, megatron_lm_config: {no_save_optim: true}}",
       "without the optimizer"},
      {"compute_environment: AMAZON_SAGEMAKER\nec2_instance_type: x", "SageMaker"},
      {"strategy: {qat: {enable: true, algo: KL}}", "strategy.qat.algo is KL"},
      {"{distributed_type: MEGATRON_LM, megatron_lm_config: {expert_model_parallel_size: 2}}",
       "lacks expert"}};
  for (const auto& [file, words] : lacks) {
    EXPECT_TRUE(succeeded(show(file)));
    EXPECT_TRUE(rejected(accel({"launch", "--config_file", "config.yaml", "touch", "ran"}),
                         {"config.yaml:1", words}));
  }
  EXPECT_FALSE(exists(temp_dir() / "ran"));
}

TEST_F(Resolving, ChoosesTheDevice) {
  const Variables unchosen{{"ACCEL_DEVICE", "auto"}};  // The tests' own is cpu.
  EXPECT_TRUE(
      shows(show("distributed_type: FSDP\ngpu_ids: all", {}, unchosen), {{"device", "auto"}}));
  EXPECT_TRUE(shows(show("distributed_type: 'NO'", {"--num_processes", "2"}, unchosen),
                    {{"device", "auto"}}));
  EXPECT_TRUE(shows(show("distributed_type: MULTI_CPU"), {{"device", "cpu"}}));
  EXPECT_TRUE(shows(show("distributed_type: MULTI_GPU", {"--cpu"}), {{"device", "cpu"}}));
  EXPECT_TRUE(shows(show("distributed_type: MULTI_GPU\ngpu_ids: 3,1"), {{"device", "cuda"}}));
  const auto plan = accel({"launch", "--dry_run", "--config_file", "config.yaml", "./train"});
  EXPECT_TRUE(detail::built_with_cuda()
                  ? contains(plan.output, {"On 2 rank(s)", "ACCEL_GPU_IDS=3,1"})
                  : rejected(plan, {"config.yaml:1", "without CUDA", "Add --cpu"}));
  EXPECT_TRUE(rejected(show("gpu_ids: 0,x"), {"gpu_ids", "whole numbers"}));
}

TEST_F(Resolving, GivesOneLineForAKeyWithoutEffectAndNeverShowsASecret) {
  const auto result = accel({"launch", "--rdzv_conf", "1", "--rdzv_backend", "static", "true"});
  EXPECT_TRUE(succeeded(result));
  EXPECT_EQ(result.errors,
            "accel: notice: --rdzv_conf is ignored: it only tunes Python's launchers. See accel "
            "launch --help for accel's own flags\n");
  EXPECT_EQ(accel({"launch", "-q", "--rdzv_conf", "1", "true"}).errors, "");
  for (const char* value : {"hush", "[hush]", R"("hush\q")"}) {
    const auto shown =
        show(fmt::format("aws_secret_access_key: {}", value), {"--aws_access_key_id", "hush"});
    EXPECT_NE(shown.errors, "");
    EXPECT_FALSE(contains(shown.output + shown.errors, {"hush"}));
  }
}

TEST_F(Resolving, IgnoredSwitchesTakeNoValueAndDefaultsGetNoNotice) {
  EXPECT_EQ(
      accel({"launch", "--tpu_name", "a", "--dynamo_use_dynamic", "--tpu_use_sudo", "echo", "ran"})
          .output,
      "ran\n");
  EXPECT_EQ(show("downcast_bf16: 'no'\nmain_training_function: main\ntpu_env: []").errors, "");
  EXPECT_TRUE(contains(show("fsdp_config: {fsdp_sync_module_states: false}").errors,
                       {"fsdp_sync_module_states is ignored"}));
}

TEST_F(Resolving, NoPatternForIgnoredKeysHidesAMisspelling) {
  EXPECT_TRUE(rejected(show("tpu_use_clustr: true"), {"Did you mean tpu_use_cluster?"}));
  EXPECT_TRUE(rejected(show("{}", {"--tpu_clustr"}), {"Did you mean --tpu_cluster?"}));
  for (const auto& [typed, meant] : Shown{{"gradent_cliping", "gradient_clipping"},
                                          {"pf16", "f16"},
                                          {"elasticty", "elasticity"}}) {
    write("ds.json", fmt::format(R"({{"{}": 1}})", typed));
    EXPECT_TRUE(rejected(show("{}", {"--deepspeed_config_file", "ds.json"}),
                         {"Did you mean", meant + '?'}));
  }
}

}  // namespace
}  // namespace accel::tests
