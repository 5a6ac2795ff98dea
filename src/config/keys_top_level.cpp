// The keys at the top of a config file: accel's own, Accelerate's and torchrun's.
#include "config/schema.hpp"

namespace accel::detail {
namespace {

using enum Type;

Section training() {
  std::vector rows{
      effect(Count, "gradient_accumulation_steps=1", "Micro-batches per update"),
      effect(Number, "gradient_clipping=0",
             "Each step first clips its gradients to this norm; 0 is off"),
      effect(Boolean, "sync_with_dataloader=true",
             "A loader's last batch ends gradient accumulation"),
      effect(Boolean, "broadcast_buffers=true",
             "After each update, floating-point buffers are averaged over the ranks and others are "
             "taken from rank 0. If false, each rank keeps its own, at `prepare` too"),
      effect(Positive, "bucket_cap_mb=25", "The most gradient data in one reduction, in MiB"),
      effect(Boolean, "overlap_communication",
             "Traffic runs beside computation; by default over NCCL and between hosts")
          .unset_by("auto"),
      effect(Choice, "transport=auto", "`mpi` does without shared memory, and `store` without MPI")
          .among("auto mpi store"),
      effect(Choice, "device=auto", "By default GPUs where there are some")
          .among("auto cpu cuda=gpu"),
      effect(List, "gpu_ids", "The GPUs for each machine's ranks, in their order; by default all")
          .unset_by("all"),
      effect(Switch, "debug=false", "Checks that replicas are identical and gradients finite"),
      effect(Positive, "timeout=1800", "Seconds that a rank waits for the others before it throws"),
      effect(Whole, "seed", "Seeds LibTorch when the `Accelerator` is made"),
      effect(Choice, "mixed_precision=no", "The type in which prepared models compute")
          .among("no=false=off=none fp16=float16 bf16=bfloat16 fp8"),
      effect(Choice, "amp_level=o1",
             "`o2` keeps weights in low precision with float32 masters, and `o3` without them")
          .among("o1 o2 o3"),
      effect(List, "amp_white_list", "Operators that mixed precision always runs in 16 bits"),
      effect(List, "amp_black_list", "Operators that it runs in float32"),
      effect(List, "amp_black_weights", "Weights or modules whose products it runs in float32"),
      effect(Boolean, "amp_guard=false", "It acts only inside `accelerator.autocast()`"),
      effect(Boolean, "amp_promote=true",
             "If false, arithmetic between 16-bit and float32 tensors runs in 16 bits"),
      effect(Boolean, "sum_over_ranks=false sum_over_micro_batches=false",
             "Gradients are summed in place of averaged"),
      effect(Choice, "quantize_frozen=no", "Stores frozen linear layers in few bits")
          .among("no=false=off=none nf4 int8"),
      effect(Boolean, "qat=false", "Linear layers round their weights and inputs to integers"),
      effect(Count, "qat_weight_bits=8 qat_activation_bits=8", "From 2 to 16"),
      effect(Boolean, "qat_channel_wise=true", "If false, a weight has one scale for all outputs"),
      effect(List, "qat_skip_modules=skip_quant",
             "A layer whose path contains one of these is not rounded"),
      effect(Boolean, "scaler_enabled", "Scales the loss; by default only under `fp16`")
          .unset_by("auto"),
      effect(Positive, "scaler_init_scale=65536", "The first loss scale"),
      effect(Positive, "scaler_growth_factor=2", "What the scale grows by; above 1"),
      effect(Count, "scaler_growth_interval=2000", "Clean updates in a row before it grows"),
      effect(Positive, "scaler_backoff_factor=0.5", "What the scale shrinks by; below 1"),
      effect(Count, "scaler_backoff_interval=1", "Overflows in a row before it shrinks"),
      effect(Number, "scaler_min_scale=0", "The scale shrinks no further"),
      effect(Boolean, "scaler_dynamic=true", "If false, the scale never changes"),
      effect(Boolean, "activation_checkpointing",
             "Recomputes regions marked with `accel::checkpoint`, which is the default. If true, "
             "also a model's repeated blocks"),
      effect(List, "recompute_modules", "The modules to recompute, such as `layers.*.mlp`"),
      effect(List, "no_recompute_segments", "Outermost regions, from 0, that are not recomputed"),
      effect(Boolean, "sync_batch_norm=true",
             "BatchNorm uses the statistics of the global batch. If false, each rank's own"),
      effect(Boolean, "compile=false",
             "Prepared models run with fused kernels on CPUs, and as CUDA graphs on GPUs"),
      effect(Choice, "comm_hook=no", "Compresses gradients on their way between ranks")
          .among("no=false=off=none fp16=float16 bf16=bfloat16 power_sgd=powersgd"),
      effect(Count, "power_sgd_rank=4", "The width of PowerSGD's factors"),
      effect(Whole, "power_sgd_start=10", "Exact reductions before PowerSGD begins"),
      effect(Choice, "sharding_strategy=NO_SHARD",
             "Which of the optimizer state, gradients and weights are sharded")
          .among("NO_SHARD SHARD_OPTIMIZER SHARD_GRAD_OP FULL_SHARD HYBRID_SHARD "
                 "HYBRID_SHARD_ZERO2"),
      effect(Count, "dp_shard_size=1",
             "Above 1, the ranks that share one sharded copy of the model"),
      effect(Count, "dp_replicate_size=1", "Above 1, the number of sharded copies"),
      effect(Choice, "auto_wrap_policy",
             "Which modules' weights are gathered together; by default accel chooses")
          .among("TRANSFORMER_BASED_WRAP SIZE_BASED_WRAP NO_WRAP"),
      effect(List, "transformer_layer_cls_to_wrap", "The classes for `TRANSFORMER_BASED_WRAP`"),
      effect(Whole, "min_num_params=100000000", "The least size for `SIZE_BASED_WRAP`"),
      effect(Text, "ignored_modules", "A regular expression for modules that stay replicated"),
      effect(Choice, "backward_prefetch",
             "When backward gathers the next unit; by default `BACKWARD_PRE` if traffic overlaps")
          .among("BACKWARD_PRE BACKWARD_POST NO_PREFETCH"),
      effect(Boolean, "forward_prefetch",
             "Forward gathers the next unit early; by default if traffic overlaps"),
      effect(Boolean, "offload_optimizer=false offload_params=false",
             "Shards are kept and updated in host memory"),
      effect(Text, "project_dir=.", "Numbered checkpoints go to its folder `checkpoints`"),
      effect(Count, "total_limit", "How many of this run's checkpoints are kept; by default all"),
      effect(Boolean, "save_on_each_node=false", "For hosts that do not share a disk"),
      effect(Choice, "state_dict_type=FULL_STATE_DICT",
             "With the other values, each rank saves its own shards")
          .among("FULL_STATE_DICT LOCAL_STATE_DICT SHARDED_STATE_DICT"),
      effect(Boolean, "save_frozen_weights",
             "Whether checkpoints hold frozen weights; by default unless the model has an adapter"),
      effect(Boolean, "async_save=false", "Training goes on while a checkpoint is written"),
      effect(List, "log_with=tensorboard,jsonl",
             "The trackers that `init_trackers` starts: `tensorboard`, `jsonl`, `mlflow`, or `no`"),
      effect(Text, "logging_dir",
             "For trackers' files and profiles; by default `logs` in `project_dir`"),
      effect(Choice, "log_level=info", "The lowest level that a `Logger` shows")
          .among("debug info warning=warn error"),
      effect(Count, "tp_size=1", "The ranks in each tensor-parallel group"),
      effect(Boolean, "sequence_parallel=false",
             "Tensor-parallel ranks also split the sequence after a `SplitSequence`"),
      effect(Boolean, "vocab_parallel_embedding=true",
             "If false, each tensor-parallel rank holds a whole `VocabParallelEmbedding`"),
      effect(Boolean, "vocab_parallel_loss=true",
             "If false, `vocab_parallel_cross_entropy` gathers the logits"),
      effect(Count, "pp_size=1", "The ranks in each pipeline"),
      effect(Count, "vpp_size=1", "The stages on each pipeline rank"),
      effect(Choice, "pipeline_schedule=1F1B",
             "The order of forward and backward passes; `VPP` if `vpp_size` is above 1")
          .among("FThenB=GPipe 1F1B VPP=interleaved Eager1F1B ZBH1 ZBVPP"),
      effect(Count, "num_micro_batches",
             "The micro-batches into which `pipeline_step` splits a batch; by default `pp_size`"),
      effect(
          List, "pp_split_points",
          "The module with which each stage after the first begins; by default they are balanced"),
      effect(List, "tp_plan",
             "Overrides the cuts of `tp_size`, by entries such as "
             "`layers.*.mlp.up_proj=colwise`")
          .unset_by("auto"),
      effect(Count, "cp_size=1",
             "The ranks that divide each sequence, and exchange keys and values"),
      effect(Choice, "cp_comm_strategy=allgather",
             "With `alltoall`, keys and values go around a ring")
          .among("allgather alltoall"),
      effect(Count, "sp_size=1", "The ranks that divide each sequence, and attention by its heads"),
      effect(Boolean, "print_plan=false", "The job prints how it splits each model"),
  };
  for (Row& row : rows) row.reaches_ranks = true;
  return {.title = "Training", .rows = rows};
}

Section launching() {
  return {
      .title = "Launching",
      .rows =
          {
              effect(
                  Choice, "distributed_type",
                  "Chooses the sections that apply. `NO` is one rank. `MULTI_CPU` and `MULTI_GPU` "
                  "choose the `device`")
                  .among("NO=false=off MULTI_CPU MULTI_GPU FSDP DEEPSPEED MEGATRON_LM MULTI_NPU "
                         "MULTI_MLU MULTI_SDAA MULTI_MUSA MULTI_XPU MULTI_HPU MULTI_NEURON MPS "
                         "XLA=TPU "
                         "DATA_PARALLEL MODEL_PARALLEL")
                  .refusing("MULTI_NPU MULTI_MLU MULTI_SDAA MULTI_MUSA MULTI_XPU MULTI_HPU "
                            "MULTI_NEURON MPS XLA DATA_PARALLEL MODEL_PARALLEL",
                            "a back end for that device or service"),
              effect(Switch, "use_cpu=false",
                     "Sets `device` to `cpu`, whatever the `distributed_type`")
                  .also("cpu"),
              effect(
                  Count, "num_processes",
                  "Ranks over all machines; by default one for each GPU if `distributed_type` asks "
                  "for several")
                  .unset_by("-1"),
              effect(Count, "nproc_per_node",
                     "Ranks on each machine, or one for each GPU or core; `auto` prefers GPUs")
                  .among("gpu cpu auto"),
              effect(Span, "num_machines",
                     "By default all of the hostfile or Slurm allocation, or 1")
                  .also("nnodes"),
              effect(Whole, "machine_rank=0", "This machine's number, where each runs a launcher")
                  .also("node_rank"),
              effect(Text, "main_process_ip", "Machine 0's address, where each runs a launcher")
                  .also("master_addr"),
              effect(Whole, "main_process_port=29500",
                     "Machine 0's port. A job on one machine finds a free one")
                  .also("master_port"),
              effect(Text, "rdzv_endpoint", "Machine 0's address and port, as `HOST:PORT`"),
              effect(Text, "rdzv_backend=static",
                     "With `c10d`, launchers that are given no number draw one from machine 0's"),
              effect(Text, "rdzv_id", "The job's name, on which those launchers must agree"),
              effect(Count, "num_cpu_threads_per_process",
                     "By default `OMP_NUM_THREADS`, or else an even share of the cores"),
              effect(Switch, "enable_cpu_affinity=false",
                     "Binds each rank to its share of the cores"),
              effect(Text, "log_dir", "Appends each rank's output to files in this folder"),
              effect(Text, "tee=0", "Streams whose lines get the rank as a prefix"),
              effect(Text, "redirects=0", "Streams that go only to `log_dir`"),
              effect(Text, "role=default", "The name in `tee`'s prefix"),
              effect(Number, "shutdown_timeout=30",
                     "Seconds between SIGTERM and SIGKILL for the ranks"),
              effect(Whole, "max_restarts=0", "How often a job that fails is started again"),
              effect(Switch, "quiet=false", "Hides notices"),
              sets(Boolean, "fp16", "mixed_precision", "true:fp16 false:"),
              dynamo_backend("dynamo_backend=no"),
              refusal(Switch, "module=false run_path=false", "a Python interpreter"),
          },
      .ignores = {"rdzv_conf local_addr monitor_interval local_ranks_filter log_line_* logs_specs "
                  "event_log_handler duplicate_*_filters numa_binding signals_to_handle "
                  "start_method main_training_function=main",
                  "it only tunes Python's launchers. See accel launch --help for accel's own flags",
                  "same_network standalone virtual_local_rank use_parallelism_config no_python"}};
}

Section clouds() {
  return {
      .title = "TPUs and SageMaker",
      .rows =
          {
              refusal(Choice, "compute_environment=LOCAL_MACHINE", "submission to SageMaker")
                  .among("LOCAL_MACHINE AMAZON_SAGEMAKER"),
              refusal(Switch, "tpu_use_cluster=false", "a TPU back end").also("tpu_cluster"),
          },
      .ignores = {
          "tpu_* vm env command_file commands aws_* sagemaker_* ec2_instance_type iam_role_name "
          "image_uri profile region base_job_name py*_version transformers_version additional_args",
          "it concerns only TPUs or SageMaker", "downcast_bf16 tpu_use_sudo"}};
}

}  // namespace

std::vector<Section> top_level_sections() { return {training(), launching(), clouds()}; }

}  // namespace accel::detail
