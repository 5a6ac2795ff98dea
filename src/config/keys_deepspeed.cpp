// Accelerate's `deepspeed_config` map, and the DeepSpeed JSON file that it can name.
#include "config/schema.hpp"

namespace accel::detail {
namespace {

using enum Type;

constexpr std::string_view in_use = "distributed_type=DEEPSPEED";
constexpr std::string_view tunes_sharding = "it only tunes DeepSpeed's sharding";
constexpr std::string_view tunes_offloading = "it only tunes offloading";
constexpr std::string_view tunes_traffic = "it only tunes DeepSpeed's communication";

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
              effect(FileName, "deepspeed_config_file", "A DeepSpeed JSON file to read"),
              stage("zero_stage=2"),
              sets(Count, "gradient_accumulation_steps", "gradient_accumulation_steps"),
              sets(Number, "gradient_clipping", "gradient_clipping"),
              device("offload_optimizer_device=none", "offload_optimizer"),
              device("offload_param_device=none", "offload_params"),
              sets(FileName, "deepspeed_hostfile", "mpirun_config.hostfile"),
              refusal(Text, "deepspeed_exclusion_filter deepspeed_inclusion_filter",
                      "filters for hostfiles"),
              refusal(List, "deepspeed_moe_layer_cls_names", "expert parallelism"),
              notice(Text, "offload_optimizer_nvme_path=none offload_param_nvme_path=none",
                     tunes_offloading),
              notice(Boolean, "zero3_init_flag=false",
                     "the program chooses that with init_empty_weights"),
              notice(Boolean, "zero3_save_16bit_model=false", tunes_sharding),
              notice(Text, "deepspeed_multinode_launcher=pdsh", "mpirun starts the ranks"),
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
          sets(Number, "gradient_clipping", "gradient_clipping"),
          notice(Any, "optimizer scheduler", "the program builds its own"),
          notice(Count, "train_batch_size train_micro_batch_size_per_gpu",
                 "the program sets its own batch size"),
          notice(Boolean, "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer",
                 "any optimizer works"),
          notice(Boolean, "prescale_gradients=false sparse_gradients=false disable_allgather=false",
                 tunes_traffic),
          notice(Positive, "gradient_predivide_factor=1", tunes_traffic),
          notice(Count, "steps_per_print=10", for_reports),
          notice(Boolean, "wall_clock_breakdown=false dump_state=false memory_breakdown=false",
                 for_reports),
          notice(Any, "tensorboard wandb comet csv_monitor flops_profiler comms_logger",
                 for_reports),
          notice(Any, "activation_checkpointing", "the program marks what is recomputed"),
          notice(Any, "aio", tunes_offloading),
          notice(Any, "checkpoint", "accel's own keys choose how checkpoints are saved"),
          notice(Any, "compile", "LibTorch has no graph compiler"),
          refusal(Any, "amp torch_autocast data_types communication_data_type",
                  "a choice of types beyond mixed_precision and comm_hook"),
          refusal(Any,
                  "autotuning compression_training curriculum_learning data_efficiency eigenvalue "
                  "elasticity hybrid_engine pipeline progressive_layer_drop sparse_attention "
                  "tensor_parallel",
                  "that feature of DeepSpeed"),
      });
}

Section json_zero() {
  return json(
      "deepspeed_json.zero_optimization",
      {
          stage("stage=0"),
          sets(Boolean, "cpu_offload=false", "offload_optimizer", "false:"),
          sets(Boolean, "cpu_offload_params=false", "offload_params", "false:")
              .also("cpu_offload_param"),
          sets(Boolean, "overlap_comm", "overlap_communication"),
          notice(Boolean,
                 "allgather_partitions=true reduce_scatter=true contiguous_gradients=true "
                 "round_robin_gradients=false use_multi_rank_bucket_allreduce=true "
                 "ignore_unused_parameters=true",
                 tunes_traffic),
          notice(Number, "allgather_bucket_size reduce_bucket_size", tunes_traffic),
          notice(Number,
                 "sub_group_size stage3_prefetch_bucket_size stage3_param_persistence_threshold "
                 "stage3_model_persistence_threshold stage3_max_live_parameters "
                 "stage3_max_reuse_distance zero_hpz_partition_size",
                 tunes_sharding),
          notice(Integer, "mics_shard_size", tunes_sharding),
          notice(Boolean,
                 "stage3_gather_16bit_weights_on_model_save=false "
                 "stage3_gather_fp16_weights_on_model_save=false load_from_fp32_weights=true "
                 "elastic_checkpoint=false memory_efficient_linear=true "
                 "mics_hierarchical_params_gather=false",
                 tunes_sharding),
          notice(Boolean, "cpu_offload_use_pin_memory=false", tunes_offloading),
          refusal(Boolean,
                  "zero_quantized_weights=false zero_quantized_gradients=false "
                  "zero_quantized_nontrainable_weights=false",
                  "quantisation"),
      });
}

Section json_offload(std::string_view path, std::string_view target) {
  return json(path,
              {device("device=none", target), notice(Text, "nvme_path", tunes_offloading),
               notice(Boolean,
                      "pin_memory=false fast_init=false pipeline_read=false "
                      "pipeline_write=false",
                      tunes_offloading),
               notice(Number, "buffer_count buffer_size max_in_cpu ratio", tunes_offloading)});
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
       refusal(Boolean, "fp16_master_weights_and_grads=false", "optimizers in low precision")},
      "deepspeed_json.fp16.enabled=true");
}

Section json_bf16(std::string_view path) {
  return json(path,
              {sets(Boolean, "enabled=false", "mixed_precision", "true:bf16 false:"),
               notice(Boolean, "immediate_grad_update", "gradients always add up in float32")});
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
      json_bf16("deepspeed_json.bfloat16")};
  for (Section& section : sections) {
    for (Row& row : section.rows) row.blank = "auto";
  }
  return sections;
}

}  // namespace accel::detail
