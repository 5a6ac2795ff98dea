#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace accel {

/// How ranks exchange what is in host memory. Tensors on GPUs take NCCL.
enum class Transport : std::uint8_t {
  Auto,   ///< Shared memory within a host where it can be had, and MPI for the rest.
  Mpi,    ///< MPI alone.
  Store,  ///< As `Auto`, with LibTorch's TCPStore in place of MPI. Slow between hosts.
};

/// The type in which autocast computes.
enum class PrecisionType : std::uint8_t { NO, FP16, BF16 };

enum class AmpLevel : std::uint8_t {
  O1,  ///< Weights stay float32, and each operation casts what it needs.
  O2,  ///< Matrices and filters are kept in low precision, and optimizers update float32 masters.
};

/// The form in which gradients travel between ranks.
enum class DDPCommunicationHookType : std::uint8_t {
  NO,
  FP16,
  BF16,
  POWER_SGD,  ///< Two thin factors per matrix. What they miss is added to the next gradient.
};

/// What each rank keeps only its own part of.
enum class ShardingStrategy : std::uint8_t {
  NO_SHARD,
  SHARD_OPTIMIZER,     ///< The optimizer's state: ZeRO stage 1.
  SHARD_GRAD_OP,       ///< Gradients too: stage 2.
  FULL_SHARD,          ///< Weights too: stage 3.
  HYBRID_SHARD,        ///< As `FULL_SHARD`, by default within each host.
  HYBRID_SHARD_ZERO2,  ///< As `SHARD_GRAD_OP`, by default within each host.
};

/// Which modules are units, whose weights are gathered together.
enum class AutoWrapPolicy : std::uint8_t { TRANSFORMER_BASED_WRAP, SIZE_BASED_WRAP, NO_WRAP };

/// When backward asks for the next unit's weights.
enum class BackwardPrefetch : std::uint8_t {
  BACKWARD_PRE,   ///< Before it works on the current unit.
  BACKWARD_POST,  ///< When that has its first gradient.
  NO_PREFETCH,
};

/// How a checkpoint stores weights and optimizer state.
enum class StateDictType : std::uint8_t {
  FULL_STATE_DICT,     ///< Whole, in Accelerate's files.
  LOCAL_STATE_DICT,    ///< The same as the next.
  SHARDED_STATE_DICT,  ///< Each rank writes its own part.
};

/// The order of a pipeline's work.
enum class PipelineSchedule : std::uint8_t {
  FThenB,    ///< All forwards, then all backwards.
  OneFOneB,  ///< "1F1B": in turns, so a rank holds at most `pp_size` micro-batches' activations.
  VPP,       ///< Interleaved 1F1B. Each rank has `vpp_size` stages, and idles that much less.
};

enum class LoggerType : std::uint8_t { TENSORBOARD, JSONL, MLFLOW };

enum class LogLevel : std::uint8_t { Debug, Info, Warning, Error };

struct ModuleSummary {
  std::string path;  ///< Such as "blocks.0".
  std::string type;  ///< Its class, such as "torch::nn::LinearImpl".
  /// The elements of its weights, without those in units inside it.
  int64_t num_params = 0;
};

struct GradScalerOptions {
  /// By default the loss is scaled only under `PrecisionType::FP16`.
  std::optional<bool> enabled{};
  /// Default 65536.
  std::optional<double> init_scale{};
  /// After `growth_interval` clean updates in a row the scale is multiplied by `growth_factor`.
  /// Defaults 2 and 2000.
  std::optional<double> growth_factor{};
  std::optional<int64_t> growth_interval{};
  /// After `backoff_interval` overflows in a row it is multiplied by `backoff_factor`. Defaults 0.5
  /// and 1.
  std::optional<double> backoff_factor{};
  std::optional<int64_t> backoff_interval{};
  /// The scale backs off no further. Default 0.
  std::optional<double> min_scale{};
  /// If false, the scale never changes. Default true.
  std::optional<bool> dynamic{};
};

/// Settings of an `Accelerator`, which must be the same on all ranks. A field that is set wins over
/// the launcher's flags and config file; one left unset takes their value, or else the default.
struct Options {
  /// Micro-batches per update. Default 1.
  std::optional<int64_t> gradient_accumulation_steps{};
  /// Each optimizer's step first clips its gradients to this total norm. Default 0, which is off.
  std::optional<double> gradient_clipping{};
  /// Whether a loader's last batch closes the accumulation window. Default true.
  std::optional<bool> sync_with_dataloader{};
  /// Whether floating-point buffers are averaged over the ranks after each update, and other
  /// buffers are taken from rank 0. If false, each rank keeps its own, at `prepare` too. Default
  /// true.
  std::optional<bool> broadcast_buffers{};
  /// The most gradient data in one reduction, in MiB. Default 25.
  std::optional<double> bucket_cap_mb{};
  /// Whether reductions run during backward. By default they do over NCCL and between hosts.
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
  /// Whether regions marked with `accel::checkpoint` are recomputed. Default true.
  std::optional<bool> activation_checkpointing{};
  /// Outermost regions that are not, numbered from 0 in each call of a prepared model.
  std::optional<std::vector<int64_t>> no_recompute_segments{};
  /// Whether every BatchNorm in a prepared model acts as a `SyncBatchNorm`, which uses the
  /// statistics of the global batch. Default true.
  std::optional<bool> sync_batch_norm{};
  /// Default `DDPCommunicationHookType::NO`.
  std::optional<DDPCommunicationHookType> comm_hook{};
  /// The width of PowerSGD's factors. Default 4.
  std::optional<int64_t> power_sgd_rank{};
  /// How many reductions are exact before PowerSGD begins. Default 10.
  std::optional<int64_t> power_sgd_start{};
  /// Default `NO_SHARD`, or `FULL_SHARD` if `dp_shard_size` is above 1.
  std::optional<ShardingStrategy> sharding_strategy{};
  /// The ranks that divide one copy of the model, and the number of copies. Either gives the other.
  std::optional<int64_t> dp_shard_size{};
  std::optional<int64_t> dp_replicate_size{};
  /// By default it follows from which of the next two is set, or else accel chooses the units.
  std::optional<AutoWrapPolicy> auto_wrap_policy{};
  /// Class names, with or without their namespace and "Impl".
  std::optional<std::vector<std::string>> transformer_layer_cls_to_wrap{};
  /// Default 100 million.
  std::optional<int64_t> min_num_params{};
  /// Chooses the units in place of a policy. It is asked about inner modules first.
  std::function<bool(const ModuleSummary&)> is_unit{};
  /// A regular expression. A module whose whole path matches stays replicated, with all inside it.
  std::optional<std::string> ignored_modules{};
  /// By default `BACKWARD_PRE` where communication overlaps computation, and else `NO_PREFETCH`.
  std::optional<BackwardPrefetch> backward_prefetch{};
  /// Whether forward asks for the next unit early. By default where communication overlaps.
  std::optional<bool> forward_prefetch{};
  /// Numbered checkpoints go to its folder "checkpoints". By default the working directory.
  std::optional<std::filesystem::path> project_dir{};
  /// How many of them are kept. By default all.
  std::optional<int64_t> total_limit{};
  /// For hosts that do not share a disk: each gets all that its ranks need. Default false.
  std::optional<bool> save_on_each_node{};
  /// Default `FULL_STATE_DICT`. A load takes either.
  std::optional<StateDictType> state_dict_type{};
  /// Whether `save_state` returns after a copy in memory, which a thread then writes. Default
  /// false.
  std::optional<bool> async_save{};
  /// Whether to train on CPUs even where there are GPUs. Default false.
  std::optional<bool> cpu{};
  /// Either keeps a GPU job's shards in host memory, with their gradients and optimizer state, and
  /// updates them there. They need a sharding strategy. Default false.
  std::optional<bool> offload_params{};
  std::optional<bool> offload_optimizer{};
  /// After each update, checks that replicas are identical and gradients finite. Default false.
  std::optional<bool> debug{};
  /// The trackers that `init_trackers` starts. Default `TENSORBOARD` and `JSONL`.
  std::optional<std::vector<LoggerType>> log_with{};
  /// For trackers' files and profiles. By default the folder "logs" in `project_dir`.
  std::optional<std::filesystem::path> logging_dir{};
  /// The least that a `Logger` shows. Default `LogLevel::Info`.
  std::optional<LogLevel> log_level{};
  /// The ranks that divide each parallel layer. Default 1.
  std::optional<int64_t> tp_size{};
  /// Whether they also divide the sequence after a `SplitSequence`. Default false.
  std::optional<bool> sequence_parallel{};
  /// If false, each holds a whole `VocabParallelEmbedding`. Default true.
  std::optional<bool> vocab_parallel_embedding{};
  /// If false, `vocab_parallel_cross_entropy` gathers the logits. Default true.
  std::optional<bool> vocab_parallel_loss{};
  /// The ranks that a model's stages are dealt to, and the stages for each. Default 1.
  std::optional<int64_t> pp_size{};
  std::optional<int64_t> vpp_size{};
  /// Default `OneFOneB`, or `VPP` if `vpp_size` is above 1.
  std::optional<PipelineSchedule> pipeline_schedule{};
  /// The parts into which `pipeline_step` divides a batch. Default `pp_size`.
  std::optional<int64_t> num_micro_batches{};
};

}  // namespace accel
