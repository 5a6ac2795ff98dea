// Paddle's auto-parallel strategy, with Paddle's defaults.
#include "config/schema.hpp"

namespace accel::detail {
namespace {

using enum Type;

constexpr std::string_view searches = "a search for strategies";
constexpr std::string_view tunes_paddle = "it only tunes Paddle's executor";

Section paddle_block(const std::string& path, std::vector<Row> rows, IgnoreRule ignores = {}) {
  return {.title = "Paddle strategy",
          .path = path,
          .has_flags = false,
          .rows = std::move(rows),
          .ignores = ignores};
}

// A block that is used only if its `enable` is true.
Section category(const std::string& path, std::vector<Row> rows, IgnoreRule ignores = {}) {
  Section section = paddle_block(path, std::move(rows), ignores);
  section.gate = path + ".enable=true";
  return section;
}

Row enable() { return effect(Boolean, "enable=false", "Switches this category on"); }

}  // namespace

std::vector<Section> paddle_sections() {
  return {
      paddle_block("strategy",
                   {sets(Whole, "seed", "seed"),
                    refusal(Choice, "auto_mode=semi", searches).among("semi full"),
                    sets(Boolean, "gradient_scale=true", "sum_over_ranks", "true: false:true"),
                    refusal(Boolean, "split_data=true", "a way to give all ranks the same batches"),
                    refusal(Boolean, "reinit=false", "re-initialisation of weights")},
                   {"*_using_allreduce_avg use_cache return_numpy all_ranks", tunes_paddle}),
      category("strategy.recompute",
               {sets(Boolean, "enable", "activation_checkpointing"),
                sets(List, "no_recompute_segments", "no_recompute_segments")},
               {"checkpoints sr refined_ops_patterns enable_tuning",
                "the program, or recompute_modules, chooses what is recomputed"}),
      category("strategy.amp",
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
                sets(List, "custom_white_list", "amp_white_list"),
                sets(List, "custom_black_list", "amp_black_list"),
                sets(List, "custom_black_varnames", "amp_black_weights"),
                sets(Boolean, "use_fp16_guard=false use_bf16_guard=false", "amp_guard", "false:"),
                sets(Boolean, "use_promote=true", "amp_promote", "true:")},
               {"use_master_grad", "gradients always add up in float32"}),
      category("strategy.sharding",
               {enable(),
                sets(Choice, "stage=1", "sharding_strategy",
                     "1:SHARD_OPTIMIZER 2:SHARD_GRAD_OP 3:FULL_SHARD")
                    .among("1 2 3"),
                sets(Count, "degree=8", "dp_shard_size"),
                sets(Boolean, "enable_overlap=false", "overlap_communication", "false:")},
               {"*comm* *_numel *tuning* enable_tensor_fusion release_gradients "
                "save_unbalanced_param partition_algor",
                tunes_paddle}),
      category("strategy.gradient_merge",
               {enable(), sets(Count, "k_steps=1", "gradient_accumulation_steps"),
                sets(Boolean, "avg=true", "sum_over_micro_batches", "true: false:true")}),
      category(
          "strategy.pipeline",
          {enable(), sets(Count, "pp_degree=1", "pp_size"), sets(Count, "vpp_degree=1", "vpp_size"),
           sets(Count, "accumulate_steps=1", "num_micro_batches"),
           sets(Choice, "schedule_mode=1F1B", "pipeline_schedule")
               .among("1F1B FThenB Eager1F1B VPP ZBH1 ZBVPP")},
          {"*_batch_size vpp_seg_method *_shared_params *_overlap split_backward job_schedule_* "
           "memory_limit_times program_runtimes",
           "the program lists the stages, and each batch is split into `accumulate_steps` parts"}),
      category("strategy.qat",
               {sets(Boolean, "enable=false", "qat"),
                sets(Boolean, "channel_wise_abs_max=true", "qat_channel_wise"),
                sets(Count, "weight_bits=8", "qat_weight_bits"),
                sets(Count, "activation_bits=8", "qat_activation_bits"),
                sets(List, "not_quant_pattern=skip_quant", "qat_skip_modules"),
                refusal(Text, "algo", "scales from anything but the largest value")},
               {"onnx_format=true", "save_model writes floats, or integers with their scales"}),
      category("strategy.tuning",
               {refusal(Boolean, "enable=false run_after_tuning=true debug=false", searches),
                refusal(Whole, "profile_start_step=1 profile_end_step=1", searches)}),
      category("strategy.dp_optimization",
               {enable(), sets(Positive, "fuse_grad_size_in_MB=32", "bucket_cap_mb"),
                sets(Boolean, "overlap_comm_cacl=true", "overlap_communication")},
               {"fuse_all_reduce_ops gradient_sync_after_accumulate",
                "gradients are always reduced in buckets, once per window"}),
      paddle_block("strategy.dataset", {},
                   {"enable=false num_shards=1", "the loader shards the data"}),
      paddle_block("strategy.fused_linear_promotion",
                   {sets(Boolean, "enable=false", "compile", "false:")}),
      paddle_block("strategy.fused_passes", {sets(Boolean, "enable=false", "compile", "false:")},
                   {"fused_passes_list", "accel applies all of its fusions"}),
      paddle_block("strategy.mp_optimization",
                   {sets(Boolean, "replace_with_c_embedding", "vocab_parallel_embedding"),
                    sets(Boolean, "replace_with_parallel_cross_entropy", "vocab_parallel_loss")},
                   {"*_overlapping=false", tunes_paddle}),
      paddle_block("strategy.sp_optimization", {sets(Boolean, "enable", "sequence_parallel")}),
  };
}

}  // namespace accel::detail
