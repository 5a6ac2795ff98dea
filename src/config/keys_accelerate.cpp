// The nested maps of Accelerate's config file.
#include "config/schema.hpp"

namespace accel::detail {
namespace {

using enum Type;

Section mpirun() {
  return {.title = "mpirun",
          .path = "mpirun_config",
          .prefix = "mpirun_",
          .rows = {effect(FileName, "hostfile", "The machines to run on")},
          .ignores = {"ccl=0", "accel does not use oneCCL"}};
}

Section fsdp() {
  return {
      .title = "FSDP",
      .path = "fsdp_config",
      .prefix = "fsdp_",
      .gate = "distributed_type=FSDP",
      .rows =
          {
              effect(Choice, "version=1",
                     "Version 2 does not use `fsdp_sharding_strategy`, and by default saves "
                     "`SHARDED_STATE_DICT`")
                  .among("1 2"),
              sets(Choice, "sharding_strategy=FULL_SHARD", "sharding_strategy")
                  .among("FULL_SHARD=1 SHARD_GRAD_OP=2 NO_SHARD=3 HYBRID_SHARD=4 "
                         "HYBRID_SHARD_ZERO2=5"),
              sets(Choice, "reshard_after_forward=true", "sharding_strategy",
                   "true:FULL_SHARD false:SHARD_GRAD_OP")
                  .among("true=yes=on false=no=off=0 FULL_SHARD=1 SHARD_GRAD_OP=2 NO_SHARD=3 "
                         "HYBRID_SHARD=4 HYBRID_SHARD_ZERO2=5"),
              sets(Boolean, "offload_params=false", "offload_params"),
              sets(Boolean, "activation_checkpointing=false", "activation_checkpointing", "false:"),
              sets(Choice, "auto_wrap_policy", "auto_wrap_policy")
                  .among("TRANSFORMER_BASED_WRAP SIZE_BASED_WRAP NO_WRAP"),
              sets(List, "transformer_layer_cls_to_wrap", "transformer_layer_cls_to_wrap"),
              sets(Whole, "min_num_params=100000000", "min_num_params"),
              sets(Text, "ignored_modules", "ignored_modules"),
              sets(Choice, "backward_prefetch", "backward_prefetch")
                  .among("BACKWARD_PRE=1 BACKWARD_POST=2 NO_PREFETCH=3")
                  .also("backward_prefetch_policy"),
              sets(Boolean, "forward_prefetch", "forward_prefetch"),
              sets(Choice, "state_dict_type=FULL_STATE_DICT", "state_dict_type")
                  .among("FULL_STATE_DICT=1 LOCAL_STATE_DICT=2 SHARDED_STATE_DICT=3"),
          },
      .ignores = {"use_orig_params=true sync_module_states=true cpu_ram_efficient_loading=true",
                  "a model always keeps its own parameters and gets rank 0's values, and the "
                  "program chooses init_empty_weights"}};
}

Section parallelism() {
  return {.title = "Parallelism",
          .path = "parallelism_config",
          .prefix = "parallelism_config_",
          .rows =
              {
                  sets(Count, "dp_replicate_size=1", "dp_replicate_size"),
                  sets(Count, "dp_shard_size=1", "dp_shard_size"),
                  sets(Count, "tp_size=1", "tp_size"),
                  sets(Count, "cp_size=1", "cp_size"),
                  sets(Choice, "cp_comm_strategy=allgather", "cp_comm_strategy")
                      .among("allgather alltoall"),
                  sets(Count, "sp_size=1", "sp_size"),
              },
          .ignores = {"cp_backend sp_backend sp_attn_* sp_seq_*",
                      "accel has one implementation, which takes sequences of any length"}};
}

Section megatron() {
  constexpr std::string_view own_model =
      "Megatron's models and losses. Choose that in the program, and delete the key";
  return {
      .title = "Megatron-LM",
      .path = "megatron_lm_config",
      .prefix = "megatron_lm_",
      .gate = "distributed_type=MEGATRON_LM",
      .rows =
          {
              sets(Count, "tp_degree=1", "tp_size"),
              sets(Count, "pp_degree=1", "pp_size"),
              effect(Count, "num_micro_batches",
                     "A prepared loader joins this many of its batches into one, and "
                     "`num_micro_batches` is set to split that again")
                  .for_ranks(),
              sets(Boolean, "sequence_parallelism=false", "sequence_parallel"),
              sets(Number, "gradient_clipping=1", "gradient_clipping"),
              sets(Boolean, "recompute_activations=false", "activation_checkpointing", "false:"),
              sets(Boolean, "use_distributed_optimizer=false", "sharding_strategy",
                   "true:SHARD_OPTIMIZER false:"),
              sets(Boolean, "optimizer_cpu_offload=false", "offload_optimizer"),
              refusal(Boolean, "use_custom_fsdp=false", "Megatron's own FSDP"),
              sets(Count, "context_parallel_size=1", "cp_size"),
              refusal(Count, "expert_model_parallel_size=1 expert_tensor_parallel_size=1",
                      "expert parallelism"),
              refusal(Boolean, "use_precision_aware_optimizer=false",
                      "optimizers in low precision"),
              refusal(Boolean, "no_load_optim=false no_save_optim=false",
                      "checkpoints without the optimizer. Use save_model for the weights alone"),
              refusal(Number, "attention_dropout hidden_dropout", own_model),
              refusal(Boolean,
                      "calculate_per_token_loss=true eod_mask_loss=false "
                      "use_rotary_position_embeddings",
                      own_model),
          },
      .ignores = {"recompute_granularity recompute_method recompute_num_layers decoder_last_* "
                  "overlap_* attention_backend attention_softmax_in_fp32",
                  "the program chooses its pipeline stages, recomputed regions and kernels"}};
}

Section dynamo() {
  return {.title = "Dynamo",
          .path = "dynamo_config",
          .prefix = "dynamo_",
          .rows = {dynamo_backend("backend=no")},
          .ignores = {"mode=default",
                      "accel compiles in one way, which takes any shape and needs no tuning",
                      "use_fullgraph use_dynamic use_regional_compilation"}};
}

Section fp8() {
  return {
      .title = "fp8",
      .path = "fp8_config",
      .prefix = "fp8_",
      .gate = "mixed_precision=fp8",
      .rows =
          {
              effect(Choice, "format=HYBRID", "`HYBRID` is E4M3, with E5M2 for gradients")
                  .among("HYBRID E4M3 E5M2")
                  .for_ranks(),
              effect(Whole, "margin=0", "Scales are divided by 2 to this power").for_ranks(),
              effect(
                  List, "override_linear_precision",
                  "Whether the output, the input's gradient and the weight's gradient stay in bf16")
                  .for_ranks(),
              effect(Switch, "use_autocast_during_eval=false", "Layers use fp8 after `eval()` too")
                  .for_ranks(),
          },
      .ignores = {"backend interval=1 amax_* opt_level optimization_level "
                  "enable_fsdp_float8_all_gather pad_inner_dim=true",
                  "accel has one implementation, which scales each tensor by its present maximum"}};
}

Section ipex() {
  return {.title = "Intel extension",
          .path = "ipex_config",
          .has_flags = false,
          .rows = {refusal(Boolean, "use_xpu=false xpu_enabled=false", "an XPU back end")},
          .ignores = {"ipex*=false", "accel does not use IPEX"}};
}

}  // namespace

Row dynamo_backend(std::string_view name) {
  return sets(Choice, name, "compile", "no: eager: inductor:true")
      .among(
          "no=false=off=none eager "
          "inductor=aot_eager=aot_ts_nvfuser=nvprims_nvfuser=cudagraphs=ofi=fx2trt=onnxrt="
          "tensorrt=aot_torchxla_trace_once=torchxla_trace_once=ipex=tvm=hpu_backend=neuron");
}

std::vector<Section> accelerate_sections() {
  return {mpirun(), fsdp(), parallelism(), megatron(), dynamo(), fp8(), ipex()};
}

}  // namespace accel::detail
