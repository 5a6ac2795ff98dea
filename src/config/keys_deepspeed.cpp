// Accelerate's `deepspeed_config` map, and the DeepSpeed JSON file that it can name.
#include "config/schema.hpp"

namespace accel::detail {
namespace {

using enum Type;

constexpr std::string_view in_use = "distributed_type=DEEPSPEED";
constexpr std::string_view tunes_sharding = "it only tunes DeepSpeed's sharding and communication";

Row stage(std::string_view name) {
  return sets(Choice, name, "sharding_strategy",
              "0:NO_SHARD 1:SHARD_OPTIMIZER 2:SHARD_GRAD_OP 3:FULL_SHARD")
      .among("0 1 2 3");
}

Row device(std::string_view name, std::string_view target) {
  return sets(Choice, name, target, "none:false cpu:true nvme:true")
      .among("none cpu nvme")
      .refusing("nvme", "offloading to disk");
}

Section inline_map() {
  return {.title = "DeepSpeed",
          .path = "deepspeed_config",
          .gate = std::string(in_use),
          .rows =
              {
                  effect(FileName, "deepspeed_config_file", "A DeepSpeed JSON file to read")
                      .unset_by("none"),
                  stage("zero_stage=2"),
                  sets(Count, "gradient_accumulation_steps", "gradient_accumulation_steps"),
                  sets(Number, "gradient_clipping=1", "gradient_clipping").among("0=none"),
                  device("offload_optimizer_device=none", "offload_optimizer"),
                  device("offload_param_device=none", "offload_params"),
                  sets(FileName, "deepspeed_hostfile", "mpirun_config.hostfile"),
                  refusal(Text, "deepspeed_exclusion_filter deepspeed_inclusion_filter",
                          "filters for hostfiles"),
                  effect(Text, "deepspeed_multinode_launcher=pdsh",
                         "`standard` and `nossh` leave out the hostfile, as one machine does"),
              },
          .ignores = {"zero3_*=false *_nvme_path *_moe_layer_cls_names *_communication_data_type",
                      tunes_sharding}};
}

Section json(std::string_view path, std::vector<Row> rows, IgnoreRule ignores = {},
             std::string_view gate = in_use) {
  return {.title = "DeepSpeed JSON",
          .path = std::string(path),
          .gate = std::string(gate),
          .has_flags = false,
          .rows = std::move(rows),
          .ignores = ignores};
}

Section json_offload(std::string_view path, std::string_view target) {
  return json(path, {device("device=none", target)},
              {"pin_memory=false nvme_path fast_init pipeline* buffer_* max_in_cpu ratio "
               "super_offload cpuadam_*",
               "it only tunes offloading"});
}

Section json_bf16(std::string_view path) {
  return json(
      path,
      {sets(Boolean, "enabled=false", "mixed_precision", "true:bf16 false:"),
       refusal(Boolean, "bf16_master_weights_and_grads=false bf16_optimizer_states=false",
               "optimizers in low precision")},
      {"immediate_grad_update check_*overflow *loss_scale* initial_scale_power hysteresis "
       "auto_cast",
       "bf16 gradients add up in float32, with no loss scaler unless `scaler_enabled` is set"});
}

}  // namespace

std::vector<Section> deepspeed_sections() {
  constexpr std::string_view must_agree = "The program's optimizer must agree";
  constexpr std::string_view own_kernels = "accel chooses the kernels";
  constexpr std::string_view own_schedule =
      "that schedule. Build it in the program with accel::LambdaLR, and delete the block";
  constexpr std::string_view shapes = "Shapes that schedule, as in DeepSpeed";
  std::vector sections{
      inline_map(),
      json(deepspeed_json,
           {
               sets(Count, "gradient_accumulation_steps", "gradient_accumulation_steps"),
               sets(Number, "gradient_clipping", "gradient_clipping").auto_is("1"),
               effect(Count, "train_batch_size train_micro_batch_size_per_gpu",
                      "The training loader must agree")
                   .for_ranks(),
               sets(Choice, "gradient_allreduce_op=mean", "sum_over_ranks", "mean: sum:true")
                   .among("mean sum"),
               refusal(Boolean, "managed_gradient_accumulation=true", "that feature of DeepSpeed"),
               sets(Count, "sequence_parallel_size=1", "sp_size"),
               refusal(Feature,
                       "amp=false msamp=false autotuning=false compression_training=false "
                       "curriculum_learning=false data_efficiency=false eigenvalue=false "
                       "elasticity=false hybrid_engine=false progressive_layer_drop=false "
                       "quantize_training=false tensor_parallel=false expert_parallel=false",
                       "that feature of DeepSpeed"),
               refusal(Any, "sparse_attention weight_quantization", "that feature of DeepSpeed"),
           },
           // DeepSpeed itself skips unknown keys at the top level.
           {"wall_clock_breakdown=false prescale_gradients=false *",
            "it concerns only DeepSpeed's own engine and reports, or is not a key of DeepSpeed's"}),
      json("deepspeed_json.zero_optimization",
           {
               stage("stage=0").auto_is("2"),
               sets(Boolean, "cpu_offload=false", "offload_optimizer", "false:"),
               sets(Boolean, "cpu_offload_params=false", "offload_params", "false:")
                   .also("cpu_offload_param"),
               sets(Boolean, "overlap_comm", "overlap_communication"),
               refusal(Any, "zenflow zeropp_loco_param", "that feature of DeepSpeed"),
               refusal(Boolean,
                       "zero_quantized_weights=false zero_quantized_gradients=false "
                       "zero_quantized_nontrainable_weights=false",
                       "quantisation"),
           },
           {"allgather_partitions=true reduce_scatter=true contiguous_gradients=true stage3_* "
            "*_bucket_size sub_group_size zero_hpz_* mics_* *_threshold max_live_parameters "
            "max_reuse_distance *gather* *_allreduce use_all_reduce_* *_checkpoint *memory* "
            "round_robin_gradients ignore_unused_parameters load_from_fp32_weights "
            "legacy_stage1 leaf_module override_module_apply log_* enable_sanity_checks",
            tunes_sharding}),
      json_offload("deepspeed_json.zero_optimization.offload_optimizer", "offload_optimizer"),
      json_offload("deepspeed_json.zero_optimization.offload_param", "offload_params"),
      json("deepspeed_json.fp16",
           {sets(Boolean, "enabled=false", "mixed_precision", "true:fp16 false:"),
            effect(Number, "loss_scale=0", "Above 0, a loss scale that never changes"),
            effect(Whole, "initial_scale_power=16", "The first loss scale is 2 to this power"),
            sets(Count, "loss_scale_window=1000", "scaler_growth_interval"),
            sets(Count, "hysteresis=2", "scaler_backoff_interval"),
            sets(Number, "min_loss_scale=1", "scaler_min_scale"),
            refusal(Boolean, "fp16_master_weights_and_grads=false", "optimizers in low precision")},
           {"auto_cast=false consecutive_hysteresis",
            "each operation casts its inputs, and only overflows in a row count"}),
      json_bf16("deepspeed_json.bf16"), json_bf16("deepspeed_json.bfloat16"),
      json("deepspeed_json.torch_autocast",
           {effect(Boolean, "enabled=false", "Switches this block on"),
            sets(Choice, "dtype=fp16", "mixed_precision")
                .among("fp16=float16=half=torch.float16 bf16=bfloat16=torch.bfloat16")},
           {"lower_precision_safe_modules",
            "`comm_hook` chooses the type in which gradients travel"},
           "deepspeed_json.torch_autocast.enabled=true"),
      json("deepspeed_json.data_types",
           {refusal(Choice, "param_dtype=fp32 buffer_dtype=fp32",
                    "a choice of types beyond mixed_precision and amp_level")
                .among("fp32=float32=float fp16=float16=half bf16=bfloat16")},
           {"grad_accum_dtype", "gradients always add up in float32"}),
      // api/deepspeed_file.cpp compares these keys with the optimizer's options of the same names.
      json("deepspeed_json.optimizer", {effect(Text, "type", must_agree).for_ranks()},
           {"legacy_fusion=false", own_kernels}),
      json("deepspeed_json.optimizer.params",
           {effect(Number,
                   "lr eps weight_decay momentum dampening alpha lr_decay "
                   "initial_accumulator_value",
                   must_agree)
                .for_ranks(),
            effect(List, "betas", must_agree).for_ranks(),
            effect(Boolean, "amsgrad nesterov centered", must_agree).for_ranks(),
            effect(Boolean, "adam_w_mode=true", "The type `Adam` stands for AdamW").for_ranks(),
            refusal(Boolean, "bias_correction=true", "Adam without bias correction"),
            refusal(Any,
                    "max_grad_norm max_coeff min_coeff eps_inside_sqrt freeze_step cuda_aware "
                    "comm_backend_name coeff_beta factor_max factor_min factor_threshold "
                    "var_freeze_step var_update_scaler local_step_scaler local_step_clipper "
                    "muon_lr adam_lr ns_method",
                    "DeepSpeed's own optimizers. Build one in the program, and delete the block")},
           {"torch_adam=false fused foreach set_grad_none fp32_optimizer_states", own_kernels}),
      json("deepspeed_json.scheduler",
           {effect(Choice, "type", "accel runs this schedule for each prepared optimizer")
                .among("WarmupLR WarmupDecayLR WarmupCosineLR OneCycle LRRangeTest")
                .refusing("OneCycle LRRangeTest", own_schedule)
                .for_ranks()}),
      json("deepspeed_json.scheduler.params",
           {effect(Whole, "warmup_num_steps=1000 total_num_steps",
                   "With `auto`, the program prepares a schedule of that kind itself")
                .among("auto")
                .for_ranks(),
            effect(Number, "warmup_max_lr", "With `auto`, the optimizer's own rate")
                .among("auto")
                .for_ranks(),
            effect(Number, "warmup_min_lr=0 warmup_min_ratio=0 cos_min_ratio=0.0001", shapes)
                .for_ranks(),
            effect(Choice, "warmup_type=log", shapes).among("log linear").for_ranks(),
            refusal(Text, "last_batch_iteration=-1",
                    "a way to enter a schedule other than resuming"),
            refusal(Any,
                    "cycle_min_lr cycle_max_lr decay_lr_rate cycle_first_step_size "
                    "cycle_second_step_size cycle_first_stair_count cycle_second_stair_count "
                    "decay_step_size cycle_momentum cycle_min_mom cycle_max_mom decay_mom_rate "
                    "lr_range_test_min_lr lr_range_test_step_size lr_range_test_step_rate "
                    "lr_range_test_staircase",
                    own_schedule)})};
  for (Section& section : sections) {
    for (Row& row : section.rows) {
      if (row.blank.empty() && row.choices != "auto") row.blank = "auto";
    }
  }
  return sections;
}

}  // namespace accel::detail
