#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace accel {

/// How ranks exchange data in host memory. Tensors on GPUs always go through NCCL.
enum class Transport : std::uint8_t {
  Auto,   ///< Shared memory within a host where possible, and MPI otherwise.
  Mpi,    ///< MPI alone.
  Store,  ///< Like `Auto`, with LibTorch's TCPStore in place of MPI. Slow between hosts.
};

/// The type in which autocast computes. `FP8` is `BF16`, with linear layers in 8-bit floats.
enum class PrecisionType : std::uint8_t { NO, FP16, BF16, FP8 };

/// The 8-bit floats of `PrecisionType::FP8`. `HYBRID` is E4M3, with E5M2 for gradients.
enum class Fp8Format : std::uint8_t { HYBRID, E4M3, E5M2 };

/// How frozen linear layers are stored.
enum class Quantization : std::uint8_t {
  NO,
  NF4,   ///< bitsandbytes' 4-bit NormalFloat, with a scale for each 64 weights.
  INT8,  ///< With a scale for each output.
};

/// Which weights mixed precision holds in 16 bits.
enum class AmpLevel : std::uint8_t {
  O1,  ///< Weights stay float32, and each operation casts what it needs.
  O2,  ///< Matrices and filters are in low precision, and optimizers update float32 master weights.
  O3,  ///< Matrices and filters are in low precision, and so is their optimizer state.
};

/// How gradients are compressed for the all-reduce.
enum class DDPCommunicationHookType : std::uint8_t {
  NO,
  FP16,
  BF16,
  POWER_SGD,  ///< Two low-rank factors per matrix. The error is added to the next gradient.
};

/// What is sharded across the data-parallel ranks.
enum class ShardingStrategy : std::uint8_t {
  NO_SHARD,
  SHARD_OPTIMIZER,     ///< Optimizer state: ZeRO stage 1.
  SHARD_GRAD_OP,       ///< Optimizer state and gradients: stage 2.
  FULL_SHARD,          ///< Optimizer state, gradients and weights: stage 3.
  HYBRID_SHARD,        ///< Like `FULL_SHARD`, by default within each host.
  HYBRID_SHARD_ZERO2,  ///< Like `SHARD_GRAD_OP`, by default within each host.
};

/// How modules are chosen as sharding units. The weights of a unit are gathered together.
enum class AutoWrapPolicy : std::uint8_t { TRANSFORMER_BASED_WRAP, SIZE_BASED_WRAP, NO_WRAP };

/// When backward starts to gather the next sharding unit's weights.
enum class BackwardPrefetch : std::uint8_t {
  BACKWARD_PRE,   ///< Before it computes the current unit's gradients.
  BACKWARD_POST,  ///< After the current unit's first gradient.
  NO_PREFETCH,
};

/// How a checkpoint stores weights and optimizer state.
enum class StateDictType : std::uint8_t {
  FULL_STATE_DICT,     ///< Whole tensors, in Accelerate's files.
  LOCAL_STATE_DICT,    ///< The same as `SHARDED_STATE_DICT`.
  SHARDED_STATE_DICT,  ///< Each rank writes its own shards.
};

/// The order of a pipeline's forward and backward passes.
enum class PipelineSchedule : std::uint8_t {
  FThenB,     ///< All forwards, then all backwards.
  OneFOneB,   ///< "1F1B": alternating. A rank holds at most `pp_size` micro-batches' activations.
  VPP,        ///< Interleaved 1F1B: `vpp_size` stages per rank, and that many times less idling.
  Eager1F1B,  ///< 1F1B with twice the forwards ahead, so that transfers have time to arrive.
  ZBH1,       ///< 1F1B that puts off the weights' gradients until a rank would otherwise idle.
  ZBVPP,      ///< The same for `VPP`.
};

/// How context-parallel ranks get each other's keys and values.
enum class ContextCommStrategy : std::uint8_t {
  Allgather,  ///< All at once.
  Alltoall,   ///< One rank's at a time, around a ring.
};

enum class LoggerType : std::uint8_t { TENSORBOARD, JSONL, MLFLOW };

enum class LogLevel : std::uint8_t { Debug, Info, Warning, Error };

/// A module, as `Options::is_unit` sees it.
struct ModuleSummary {
  std::string path;  ///< Such as "blocks.0".
  std::string type;  ///< Its class, such as "torch::nn::LinearImpl".
  /// The number of its parameters' elements, not counting sharding units inside it.
  int64_t num_params = 0;
};

struct GradScalerOptions {
  /// Whether the loss is scaled. By default only under `PrecisionType::FP16`.
  std::optional<bool> enabled{};
  /// The first loss scale. Default 65536.
  std::optional<double> init_scale{};
  /// After `growth_interval` updates in a row without an overflow, the scale is multiplied by
  /// `growth_factor`. The default factor is 2, and the default interval 2000.
  std::optional<double> growth_factor{};
  std::optional<int64_t> growth_interval{};
  /// After `backoff_interval` overflows in a row, the scale is multiplied by `backoff_factor`. The
  /// default factor is 0.5, and the default interval 1.
  std::optional<double> backoff_factor{};
  std::optional<int64_t> backoff_interval{};
  /// The lower limit of the scale. Default 0.
  std::optional<double> min_scale{};
  /// If false, the scale never changes. Default true.
  std::optional<bool> dynamic{};
};

/// Quantisation-aware training: linear layers round their weights and inputs to integers and back.
struct QatOptions {
  /// Default false.
  std::optional<bool> enabled{};
  /// From 2 to 16. Default 8.
  std::optional<int64_t> weight_bits{};
  std::optional<int64_t> activation_bits{};
  /// Whether each output has a scale of its own, and not the whole weight one. Default true.
  std::optional<bool> channel_wise{};
  /// A layer whose path contains one of these is not rounded. Default "skip_quant".
  std::optional<std::vector<std::string>> skip_modules{};
};

/// Settings of an `Accelerator`, which must be the same on all ranks. A field that is set overrides
/// the launcher's flags and config file. An unset field takes their value, or else its default.
struct Options {
  /// Micro-batches per update. Default 1.
  std::optional<int64_t> gradient_accumulation_steps{};
  /// Each optimizer's step first clips its gradients to this total norm. Default 0, which is off.
  std::optional<double> gradient_clipping{};
  /// Whether a loader's last batch closes the accumulation window. Default true.
  std::optional<bool> sync_with_dataloader{};
  /// Whether floating-point buffers are averaged over the ranks after each update, and other
  /// buffers are copied from rank 0. If false, each rank keeps its own buffers, even in `prepare`.
  /// Default true.
  std::optional<bool> broadcast_buffers{};
  /// The largest bucket of gradients that are reduced together, in MiB. Default 25.
  std::optional<double> bucket_cap_mb{};
  /// Whether gradients are reduced during backward. By default they are over NCCL and between
  /// hosts.
  std::optional<bool> overlap_communication{};
  /// Default `Transport::Auto`.
  std::optional<Transport> transport{};
  /// How long a rank waits for the others before it throws. Default 30 minutes.
  std::optional<std::chrono::duration<double>> timeout{};
  /// Default `PrecisionType::NO`.
  std::optional<PrecisionType> mixed_precision{};
  /// Default `AmpLevel::O1`.
  std::optional<AmpLevel> amp_level{};
  GradScalerOptions scaler{};
  /// Whether regions marked with `accel::checkpoint` are recomputed. Default true. If it is set
  /// to true, an `ExportedModel`'s repeated blocks are recomputed too.
  std::optional<bool> activation_checkpointing{};
  /// The `accel::checkpoint` regions that keep their activations and are not recomputed. Only
  /// outermost regions are numbered, from 0 in each call of a prepared model.
  std::optional<std::vector<int64_t>> no_recompute_segments{};
  /// Whether every BatchNorm in a prepared model acts as a `SyncBatchNorm`, which uses the
  /// statistics of the global batch. Default true.
  std::optional<bool> sync_batch_norm{};
  /// Default `DDPCommunicationHookType::NO`.
  std::optional<DDPCommunicationHookType> comm_hook{};
  /// The rank of PowerSGD's low-rank approximation. Default 4.
  std::optional<int64_t> power_sgd_rank{};
  /// How many reductions are exact before PowerSGD begins. Default 10.
  std::optional<int64_t> power_sgd_start{};
  /// Default `NO_SHARD`, or `FULL_SHARD` if `dp_shard_size` is above 1.
  std::optional<ShardingStrategy> sharding_strategy{};
  /// The number of ranks that one copy of the model is sharded across, and the number of copies.
  /// Set either, and the other follows.
  std::optional<int64_t> dp_shard_size{};
  std::optional<int64_t> dp_replicate_size{};
  /// By default the policy follows from whether `transformer_layer_cls_to_wrap` or `min_num_params`
  /// is set. With neither, accel chooses the sharding units.
  std::optional<AutoWrapPolicy> auto_wrap_policy{};
  /// The module classes that are sharding units, with or without their namespace and "Impl".
  std::optional<std::vector<std::string>> transformer_layer_cls_to_wrap{};
  /// The smallest module that `SIZE_BASED_WRAP` makes a sharding unit. Default 100 million
  /// elements.
  std::optional<int64_t> min_num_params{};
  /// Returns whether a module is a sharding unit, in place of `auto_wrap_policy`. It is called for
  /// inner modules first.
  std::function<bool(const ModuleSummary&)> is_unit{};
  /// A regular expression. A module whose whole path matches is not sharded, nor are its
  /// submodules.
  std::optional<std::string> ignored_modules{};
  /// By default `BACKWARD_PRE` where communication overlaps computation, and else `NO_PREFETCH`.
  std::optional<BackwardPrefetch> backward_prefetch{};
  /// Whether forward gathers the next sharding unit early. By default it does where communication
  /// overlaps computation.
  std::optional<bool> forward_prefetch{};
  /// Numbered checkpoints go to `project_dir`/checkpoints. By default the working directory.
  std::optional<std::filesystem::path> project_dir{};
  /// How many numbered checkpoints are kept. By default all.
  std::optional<int64_t> total_limit{};
  /// For hosts without a shared disk: each host saves all that its ranks need. Default false.
  std::optional<bool> save_on_each_node{};
  /// Default `FULL_STATE_DICT`. It only affects saving: a load reads every type.
  std::optional<StateDictType> state_dict_type{};
  /// Whether `save_state` only copies the state in memory, and leaves the writing to a background
  /// thread. Default false.
  std::optional<bool> async_save{};
  /// Whether to train on CPUs even where there are GPUs. Default false.
  std::optional<bool> cpu{};
  /// The two `offload_` options do the same: a GPU job keeps its shards in host memory, with their
  /// gradients and optimizer state, and updates them there. They need a sharding strategy. Default
  /// false.
  std::optional<bool> offload_params{};
  std::optional<bool> offload_optimizer{};
  /// After each update, checks that replicas are identical and gradients finite. Default false.
  std::optional<bool> debug{};
  /// The trackers that `init_trackers` starts. Default `TENSORBOARD` and `JSONL`.
  std::optional<std::vector<LoggerType>> log_with{};
  /// The folder for trackers' files and profiles. By default `project_dir`/logs.
  std::optional<std::filesystem::path> logging_dir{};
  /// The lowest level that a `Logger` shows. Default `LogLevel::Info`.
  std::optional<LogLevel> log_level{};
  /// The number of tensor-parallel ranks, across which layers are split. Default 1.
  std::optional<int64_t> tp_size{};
  /// Whether tensor-parallel ranks also split the sequence, after a `SplitSequence`. Default false.
  std::optional<bool> sequence_parallel{};
  /// If false, each tensor-parallel rank holds a whole `VocabParallelEmbedding`. Default true.
  std::optional<bool> vocab_parallel_embedding{};
  /// If false, `vocab_parallel_cross_entropy` gathers the logits. Default true.
  std::optional<bool> vocab_parallel_loss{};
  /// The number of pipeline ranks, and the number of stages on each of them. Both default to 1.
  std::optional<int64_t> pp_size{};
  std::optional<int64_t> vpp_size{};
  /// Default `OneFOneB`, or `VPP` if `vpp_size` is above 1.
  std::optional<PipelineSchedule> pipeline_schedule{};
  /// The number of micro-batches into which `pipeline_step` splits a batch. Default `pp_size`.
  std::optional<int64_t> num_micro_batches{};
  /// Whether prepared models run with accel's fused kernels on CPUs, and as CUDA graphs on GPUs.
  /// That changes rounding. Default false.
  std::optional<bool> compile{};
  /// Overrides how `tp_size` cuts a model, by entries such as "layers.*.mlp.up=colwise".
  std::optional<std::vector<std::string>> tp_plan{};
  /// The module with which each pipeline stage after the first begins. By default accel balances
  /// them.
  std::optional<std::vector<std::string>> pp_split_points{};
  /// The modules that are recomputed, such as "layers.*.mlp".
  std::optional<std::vector<std::string>> recompute_modules{};
  /// Whether the job prints how it splits each model. Default false.
  std::optional<bool> print_plan{};
  /// The number of ranks that divide each sequence, and exchange keys and values. Default 1.
  std::optional<int64_t> cp_size{};
  /// Default `Allgather`.
  std::optional<ContextCommStrategy> cp_comm_strategy{};
  /// The number of ranks that divide each sequence, and attention by its heads, as in Ulysses.
  /// Default 1.
  std::optional<int64_t> sp_size{};
  /// How `prepare` stores frozen linear layers, other than the output layer. Default `NO`.
  std::optional<Quantization> quantize_frozen{};
  /// Whether checkpoints hold frozen weights. By default they do, except for a model with an
  /// adapter.
  std::optional<bool> save_frozen_weights{};
  QatOptions qat{};
  /// Default `Fp8Format::HYBRID`.
  std::optional<Fp8Format> fp8_format{};
  /// Under mixed precision, the operators that always run in 16 bits, and those that run in
  /// float32.
  std::optional<std::vector<std::string>> amp_white_list{};
  std::optional<std::vector<std::string>> amp_black_list{};
  /// The weights or modules whose products run in float32.
  std::optional<std::vector<std::string>> amp_black_weights{};
  /// If true, mixed precision acts only inside `Accelerator::autocast`. Default false.
  std::optional<bool> amp_guard{};
  /// If false, arithmetic between 16-bit and float32 tensors runs in 16 bits. Default true.
  std::optional<bool> amp_promote{};
  /// Whether gradients are summed, and not averaged, over the data-parallel ranks and over the
  /// micro-batches of an update. Default false.
  std::optional<bool> sum_over_ranks{};
  std::optional<bool> sum_over_micro_batches{};
};

}  // namespace accel
