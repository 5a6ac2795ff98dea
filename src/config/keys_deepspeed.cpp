// Accelerate's `deepspeed_config` map, and the DeepSpeed JSON file that it can name.
#include "config/schema.hpp"

namespace accel::detail {
namespace {

using enum Type;

constexpr std::string_view in_use = "distributed_type=DEEPSPEED";
constexpr std::string_view tunes_sharding = "it only tunes DeepSpeed's sharding";
constexpr std::string_view tunes_offloading = "it only tunes offloading";
constexpr std::string_view tunes_traffic = "it only tunes DeepSpeed's communication";
constexpr std::string_view travel_wide = "`comm_hook` chooses the type in which gradients travel";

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
          .gate = in_use,
          .rows = {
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
              notice(List, "deepspeed_moe_layer_cls_names",
                     "ranks may take different paths through a sharded model"),
              notice(Text, "offload_optimizer_nvme_path=none offload_param_nvme_path=none",
                     tunes_offloading),
              notice(Boolean, "zero3_init_flag=false",
                     "the program chooses that with init_empty_weights"),
              notice(Boolean, "zero3_save_16bit_model=false", tunes_sharding),
              notice(Text, "seq_parallel_communication_data_type", travel_wide),
          }};
}

Section json(std::string_view path, std::vector<Row> rows, std::string_view gate = in_use) {
  return {.title = "DeepSpeed JSON",
          .path = path,
          .gate = gate,
          .has_flags = false,
          .rows = std::move(rows)};
}

Section json_top() {
  constexpr std::string_view for_reports = "it only concerns DeepSpeed's reports";
  return json(
      deepspeed_json,
      {
          sets(Count, "gradient_accumulation_steps", "gradient_accumulation_steps"),
          sets(Number, "gradient_clipping", "gradient_clipping").auto_is("1"),
          effect(Count, "train_batch_size train_micro_batch_size_per_gpu",
                 "The training loader must agree")
              .for_ranks(),
          notice(Boolean, "dataloader_drop_last", "it only concerns DeepSpeed's own loader"),
          notice(Boolean, "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer",
                 "any optimizer works"),
          notice(Boolean,
                 "prescale_gradients=false sparse_gradients=false disable_allgather=false "
                 "use_data_before_expert_parallelism=false",
                 tunes_traffic),
          notice(Positive, "gradient_predivide_factor=1", tunes_traffic),
          notice(Any, "steps_per_print log_level timers vocabulary_size", for_reports),
          notice(Boolean, "wall_clock_breakdown=false dump_state=false memory_breakdown=false",
                 for_reports),
          notice(Any, "tensorboard wandb comet csv_monitor flops_profiler comms_logger",
                 for_reports),
          notice(Any, "activation_checkpointing", "the program marks what is recomputed"),
          notice(Any, "aio", tunes_offloading),
          notice(Any, "checkpoint nebula datastates",
                 "accel's own keys choose how checkpoints are saved"),
          notice(Any, "compile graph_harvesting", "LibTorch has no graph compiler"),
          notice(Any, "communication_data_type seq_parallel_communication_data_type fp32_allreduce",
                 travel_wide),
          notice(Any, "pipeline", "it only concerns DeepSpeed's PipelineModule"),
          refusal(Choice, "gradient_allreduce_op=mean",
                  "summing of gradients in place of averaging")
              .among("mean sum"),
          refusal(Boolean, "managed_gradient_accumulation=true", "that feature of DeepSpeed"),
          refusal(Count, "sequence_parallel_size=1", "Ulysses' sequence parallelism"),
          notice(Count, "data_parallel_size", "it follows from the number of ranks"),
          refusal(Feature,
                  "amp=false msamp=false autotuning=false compression_training=false "
                  "curriculum_learning=false data_efficiency=false eigenvalue=false "
                  "elasticity=false hybrid_engine=false progressive_layer_drop=false "
                  "quantize_training=false tensor_parallel=false expert_parallel=false",
                  "that feature of DeepSpeed"),
          refusal(Any, "sparse_attention weight_quantization", "that feature of DeepSpeed"),
      });
}

Section json_zero() {
  return json(
      "deepspeed_json.zero_optimization",
      {
          stage("stage=0").auto_is("2"),
          sets(Boolean, "cpu_offload=false", "offload_optimizer", "false:"),
          sets(Boolean, "cpu_offload_params=false", "offload_params", "false:")
              .also("cpu_offload_param"),
          sets(Boolean, "overlap_comm", "overlap_communication"),
          notice(Boolean,
                 "allgather_partitions=true reduce_scatter=true contiguous_gradients=true "
                 "round_robin_gradients=false use_multi_rank_bucket_allreduce=true "
                 "ignore_unused_parameters=true allgather_sequential=false "
                 "stage3_allgather_sequential=false use_all_reduce_for_fetch_params=false "
                 "stage3_use_all_reduce_for_fetch_params=false",
                 tunes_traffic),
          notice(Number, "allgather_bucket_size reduce_bucket_size", tunes_traffic),
          notice(Number,
                 "sub_group_size stage3_prefetch_bucket_size stage3_param_persistence_threshold "
                 "stage3_model_persistence_threshold stage3_max_live_parameters "
                 "stage3_max_reuse_distance stage3_module_granularity_threshold "
                 "prefetch_bucket_size param_persistence_threshold model_persistence_threshold "
                 "max_live_parameters max_reuse_distance module_granularity_threshold "
                 "zero_hpz_partition_size",
                 tunes_sharding),
          notice(Integer, "mics_shard_size", tunes_sharding),
          notice(Boolean,
                 "stage3_gather_16bit_weights_on_model_save=false "
                 "stage3_gather_fp16_weights_on_model_save=false load_from_fp32_weights=true "
                 "elastic_checkpoint=false memory_efficient_linear=true "
                 "mics_hierarchical_params_gather=false gather_16bit_weights_on_model_save=false "
                 "legacy_stage1=false pipeline_loading_checkpoint=false override_module_apply=true "
                 "log_trace_cache_warnings=false enable_sanity_checks=false "
                 "save_muon_momentum_buffer_in_memory=false",
                 tunes_sharding),
          notice(Any, "leaf_module", tunes_sharding),
          refusal(Any, "zenflow zeropp_loco_param", "that feature of DeepSpeed"),
          notice(Boolean, "cpu_offload_use_pin_memory=false", tunes_offloading),
          refusal(Boolean,
                  "zero_quantized_weights=false zero_quantized_gradients=false "
                  "zero_quantized_nontrainable_weights=false",
                  "quantisation"),
      });
}

Section json_offload(std::string_view path, std::string_view target) {
  return json(path, {device("device=none", target), notice(Text, "nvme_path", tunes_offloading),
                     notice(Boolean,
                            "pin_memory=false fast_init=false pipeline_read=false "
                            "pipeline_write=false pipeline=false super_offload=false",
                            tunes_offloading),
                     notice(Number, "buffer_count buffer_size max_in_cpu ratio cpuadam_cores_perc",
                            tunes_offloading)});
}

Section json_fp16() {
  return json(
      "deepspeed_json.fp16",
      {sets(Boolean, "enabled=false", "mixed_precision", "true:fp16 false:"),
       effect(Number, "loss_scale=0", "Above 0, a loss scale that never changes"),
       effect(Whole, "initial_scale_power=16", "The first loss scale is 2 to this power"),
       sets(Count, "loss_scale_window=1000", "scaler_growth_interval"),
       sets(Count, "hysteresis=2", "scaler_backoff_interval"),
       sets(Number, "min_loss_scale=1", "scaler_min_scale"),
       notice(Boolean, "consecutive_hysteresis", "only overflows in a row count"),
       notice(Boolean, "auto_cast=false", "each operation casts its inputs"),
       refusal(Boolean, "fp16_master_weights_and_grads=false", "optimizers in low precision")});
}

Section json_bf16(std::string_view path) {
  return json(path,
              {sets(Boolean, "enabled=false", "mixed_precision", "true:bf16 false:"),
               notice(Boolean, "immediate_grad_update", "gradients always add up in float32"),
               notice(Boolean, "check_grad_overflow check_overflow",
                      "only a loss scaler skips updates; see `scaler_enabled`"),
               notice(Any,
                      "loss_scale loss_scale_window initial_scale_power hysteresis min_loss_scale "
                      "auto_cast",
                      "it belongs to fp16"),
               refusal(Boolean, "bf16_master_weights_and_grads=false bf16_optimizer_states=false",
                       "optimizers in low precision")});
}

Section json_autocast() {
  return json("deepspeed_json.torch_autocast",
              {effect(Boolean, "enabled=false", "Switches this block on"),
               sets(Choice, "dtype=fp16", "mixed_precision")
                   .among("fp16=float16=half=torch.float16 bf16=bfloat16=torch.bfloat16"),
               notice(List, "lower_precision_safe_modules", travel_wide)},
              "deepspeed_json.torch_autocast.enabled=true");
}

Section json_data_types() {
  return json("deepspeed_json.data_types",
              {notice(Text, "grad_accum_dtype", "gradients always add up in float32"),
               refusal(Choice, "param_dtype=fp32 buffer_dtype=fp32",
                       "a choice of types beyond mixed_precision and amp_level")
                   .among("fp32=float32=float fp16=float16=half bf16=bfloat16")});
}

// The ranks compare these with the program's optimizer, by their names.
std::vector<Section> json_optimizer() {
  constexpr std::string_view must_agree = "The program's optimizer must agree";
  constexpr std::string_view own_kernels = "accel chooses the kernels";
  return {
      json("deepspeed_json.optimizer", {effect(Text, "type", must_agree).for_ranks(),
                                        notice(Boolean, "legacy_fusion=false", own_kernels)}),
      json(
          "deepspeed_json.optimizer.params",
          {effect(Number,
                  "lr eps weight_decay momentum dampening alpha lr_decay "
                  "initial_accumulator_value",
                  must_agree)
               .for_ranks(),
           effect(List, "betas", must_agree).for_ranks(),
           effect(Boolean, "amsgrad nesterov centered", must_agree).for_ranks(),
           effect(Boolean, "adam_w_mode=true", "The type `Adam` stands for AdamW").for_ranks(),
           notice(Boolean, "torch_adam=false fused foreach set_grad_none fp32_optimizer_states",
                  own_kernels),
           refusal(Boolean, "bias_correction=true", "Adam without bias correction"),
           refusal(Any,
                   "max_grad_norm max_coeff min_coeff eps_inside_sqrt freeze_step cuda_aware "
                   "comm_backend_name coeff_beta factor_max factor_min factor_threshold "
                   "var_freeze_step var_update_scaler local_step_scaler local_step_clipper "
                   "muon_lr adam_lr ns_method",
                   "DeepSpeed's own optimizers. Build one in the program, and delete the block")})};
}

std::vector<Section> json_scheduler() {
  constexpr std::string_view lacks =
      "that schedule. Build it in the program with accel::LambdaLR, and delete the block";
  constexpr std::string_view shapes = "Shapes that schedule, as in DeepSpeed";
  return {json("deepspeed_json.scheduler",
               {effect(Choice, "type", "accel runs this schedule for each prepared optimizer")
                    .among("WarmupLR WarmupDecayLR WarmupCosineLR OneCycle LRRangeTest")
                    .refusing("OneCycle LRRangeTest", lacks)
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
                refusal(Integer, "last_batch_iteration=-1",
                        "a way to enter a schedule other than resuming"),
                refusal(Any,
                        "cycle_min_lr cycle_max_lr decay_lr_rate cycle_first_step_size "
                        "cycle_second_step_size cycle_first_stair_count cycle_second_stair_count "
                        "decay_step_size cycle_momentum cycle_min_mom cycle_max_mom decay_mom_rate "
                        "lr_range_test_min_lr lr_range_test_step_size lr_range_test_step_rate "
                        "lr_range_test_staircase",
                        lacks)})};
}

}  // namespace

std::vector<Section> deepspeed_sections() {
  std::vector sections{
      inline_map(),
      json_top(),
      json_zero(),
      json_offload("deepspeed_json.zero_optimization.offload_optimizer", "offload_optimizer"),
      json_offload("deepspeed_json.zero_optimization.offload_param", "offload_params"),
      json_fp16(),
      json_bf16("deepspeed_json.bf16"),
      json_bf16("deepspeed_json.bfloat16"),
      json_autocast(),
      json_data_types()};
  for (const auto& part : {json_optimizer(), json_scheduler()}) {
    sections.insert(sections.end(), part.begin(), part.end());
  }
  for (Section& section : sections) {
    for (Row& row : section.rows) {
      if (row.blank.empty() && row.choices != "auto") row.blank = "auto";
    }
  }
  return sections;
}

}  // namespace accel::detail
