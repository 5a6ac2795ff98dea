// Paddle's auto-parallel strategy, with Paddle's defaults.
#include "config/schema.hpp"

namespace accel::detail {
namespace {

using enum Type;

constexpr std::string_view tunes_paddle = "it only tunes Paddle's executor";

Section category(std::string_view path, std::string_view gate, std::vector<Row> rows) {
  return {.title = "Paddle strategy",
          .path = path,
          .gate = gate,
          .has_flags = false,
          .rows = std::move(rows)};
}

Row enable() { return effect(Boolean, "enable=false", "Switches this category on"); }

Section base() {
  return category(
      "strategy", {},
      {sets(Whole, "seed", "seed"),
       refusal(Choice, "auto_mode=semi", "a search for strategies").among("semi full"),
       refusal(Boolean, "gradient_scale=true", "summing of gradients in place of averaging"),
       refusal(Boolean, "split_data=true", "a way to give all ranks the same batches"),
       refusal(Boolean, "reinit=false", "re-initialisation of weights"),
       notice(Boolean,
              "gradient_scale_using_allreduce_avg=false use_cache=true return_numpy=true "
              "all_ranks=false",
              tunes_paddle)});
}

Section recompute() {
  constexpr std::string_view marks = "the program marks what is recomputed";
  return category(
      "strategy.recompute", "strategy.recompute.enable=true",
      {sets(Boolean, "enable", "activation_checkpointing"),
       sets(List, "no_recompute_segments", "no_recompute_segments"),
       notice(List, "checkpoints", marks), notice(Whole, "sr=0", marks),
       notice(Any, "refined_ops_patterns", marks), notice(Boolean, "enable_tuning=false", marks)});
}

Section amp() {
  constexpr std::string_view own_rules = "a way to change autocast's rules";
  return category(
      "strategy.amp", "strategy.amp.enable=true",
      {enable(),
       sets(Choice, "dtype=float16", "mixed_precision", "float16:fp16 bfloat16:bf16")
           .among("float16=fp16 bfloat16=bf16"),
       sets(Choice, "level=o1", "amp_level").among("o1 o2 o3"),
       sets(Positive, "init_loss_scaling=32768", "scaler_init_scale"),
       sets(Positive, "incr_ratio=2", "scaler_growth_factor"),
       sets(Count, "incr_every_n_steps=1000", "scaler_growth_interval"),
       sets(Positive, "decr_ratio=0.8", "scaler_backoff_factor"),
       sets(Count, "decr_every_n_nan_or_inf=2", "scaler_backoff_interval"),
       sets(Boolean, "use_dynamic_loss_scaling=true", "scaler_dynamic"),
       notice(Boolean, "use_master_grad", "gradients always add up in float32"),
       refusal(List, "custom_white_list custom_black_list custom_black_varnames", own_rules),
       refusal(Boolean, "use_fp16_guard=false use_bf16_guard=false use_promote=true", own_rules)});
}

Section sharding() {
  constexpr std::string_view tunes = "it only tunes Paddle's sharding";
  return category(
      "strategy.sharding", "strategy.sharding.enable=true",
      {enable(),
       sets(Choice, "stage=1", "sharding_strategy",
            "1:SHARD_OPTIMIZER 2:SHARD_GRAD_OP 3:FULL_SHARD")
           .among("1 2 3"),
       sets(Count, "degree=8", "dp_shard_size"),
       sets(Boolean, "enable_overlap=false", "overlap_communication", "false:"),
       notice(Boolean,
              "enable_hierarchical_comm=false enable_tuning=false "
              "release_gradients=false enable_tensor_fusion=false save_unbalanced_param=true",
              tunes),
       notice(Count,
              "param_comm_stream_num=1 grad_comm_stream_num=1 param_bucket_size_numel=1 "
              "grad_bucket_size_numel=1",
              tunes),
       notice(Integer, "comm_buffer_size_MB=256", tunes),
       notice(Text, "partition_algor=greedy_even", tunes), notice(List, "tuning_range", tunes)});
}

Section gradient_merge() {
  return category("strategy.gradient_merge", "strategy.gradient_merge.enable=true",
                  {enable(), sets(Count, "k_steps=1", "gradient_accumulation_steps"),
                   refusal(Boolean, "avg=true", "summing of gradients in place of averaging")});
}

Section pipeline() {
  constexpr std::string_view tunes = "it only tunes pipelines";
  return category(
      "strategy.pipeline", "strategy.pipeline.enable=true",
      {enable(), sets(Count, "pp_degree=1", "pp_size"), sets(Count, "vpp_degree=1", "vpp_size"),
       sets(Count, "accumulate_steps=1", "num_micro_batches"),
       sets(Choice, "schedule_mode=1F1B", "pipeline_schedule")
           .among("1F1B FThenB Eager1F1B VPP ZBH1 ZBVPP"),
       notice(Count, "micro_batch_size=1 generation_batch_size=1",
              "the loader's batch is divided into `accumulate_steps` parts"),
       notice(Text, "vpp_seg_method", "the program lists the stages, or accel balances them"),
       notice(Boolean, "auto_parallel_sync_shared_params=false", "tied weights always stay equal"),
       notice(Boolean, "enable_send_recv_overlap=false split_backward=false", tunes),
       notice(Integer,
              "job_schedule_profiler_start=-1 job_schedule_profiler_stop=-1 memory_limit_times=-1",
              tunes),
       notice(List, "program_runtimes=61,72,71,34,3", tunes)});
}

Section qat() {
  constexpr std::string_view lacks = "quantisation";
  return category(
      "strategy.qat", "strategy.qat.enable=true",
      {refusal(Boolean, "enable=false channel_wise_abs_max=true onnx_format=true", lacks),
       refusal(Count, "weight_bits=8 activation_bits=8", lacks),
       refusal(List, "not_quant_pattern=skip_quant", lacks), refusal(Text, "algo", lacks)});
}

Section tuning() {
  constexpr std::string_view lacks = "a search for strategies";
  return category("strategy.tuning", "strategy.tuning.enable=true",
                  {refusal(Boolean, "enable=false run_after_tuning=true debug=false", lacks),
                   refusal(Whole, "profile_start_step=1 profile_end_step=1", lacks)});
}

Section dp_optimization() {
  return category("strategy.dp_optimization", "strategy.dp_optimization.enable=true",
                  {enable(), sets(Positive, "fuse_grad_size_in_MB=32", "bucket_cap_mb"),
                   sets(Boolean, "overlap_comm_cacl=true", "overlap_communication"),
                   notice(Boolean, "fuse_all_reduce_ops=true gradient_sync_after_accumulate=false",
                          "gradients are always reduced in buckets, once per window")});
}

}  // namespace

std::vector<Section> paddle_sections() {
  constexpr std::string_view loader_divides = "the loader divides the data";
  constexpr std::string_view tunes_tensors = "it only tunes tensor parallelism";
  return {
      base(),
      recompute(),
      amp(),
      sharding(),
      gradient_merge(),
      pipeline(),
      qat(),
      tuning(),
      dp_optimization(),
      category("strategy.dataset", {},
               {notice(Boolean, "enable=false", loader_divides),
                notice(Count, "num_shards=1", loader_divides)}),
      category("strategy.fused_linear_promotion", {},
               {notice(Boolean, "enable=false", tunes_tensors)}),
      category("strategy.fused_passes", {},
               {notice(Boolean, "enable=false", tunes_paddle),
                notice(List, "fused_passes_list", tunes_paddle)}),
      category("strategy.mp_optimization", {},
               {sets(Boolean, "replace_with_c_embedding", "vocab_parallel_embedding"),
                sets(Boolean, "replace_with_parallel_cross_entropy", "vocab_parallel_loss"),
                notice(Boolean, "allreduce_matmul_grad_overlapping=false", tunes_tensors)}),
      category("strategy.sp_optimization", {}, {sets(Boolean, "enable", "sequence_parallel")}),
  };
}

}  // namespace accel::detail
