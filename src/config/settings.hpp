#pragma once

#include <accel/options.hpp>

#include <array>
#include <string>
#include <vector>

#include "base/environment.hpp"
#include "base/waiting.hpp"

namespace accel::detail {

class Config;

enum class DeviceKind : std::uint8_t { Auto, Cpu, Cuda };

struct DeviceSettings {
  DeviceKind kind{};
  /// Empty to use all GPUs.
  std::vector<int64_t> gpu_ids{};
};

struct ScalerSettings {
  bool enabled = false;
  double init_scale = 1;
  double growth_factor = 0;
  int64_t growth_interval = 0;
  double backoff_factor = 0;
  int64_t backoff_interval = 0;
  double min_scale = 0;
  bool dynamic = false;
};

/// How weights are grouped into units, which are gathered together as in FSDP.
struct UnitSettings {
  /// Unset if accel chooses.
  std::optional<AutoWrapPolicy> policy{};
  std::vector<std::string> classes{};
  int64_t min_num_params = 0;
  std::function<bool(const ModuleSummary&)> is_unit{};
  std::string ignored_modules{};
};

struct ShardingSettings {
  ShardingStrategy strategy{};
  /// `dp_shard_size` and `dp_replicate_size`. 1 leaves the choice to `choose_mesh`.
  int64_t shard_size = 1;
  int64_t replicate_size = 1;
  UnitSettings units{};
  std::optional<BackwardPrefetch> backward_prefetch{};
  std::optional<bool> forward_prefetch{};
  bool offloads = false;
};

struct CheckpointSettings {
  std::string project_dir{};
  std::optional<int64_t> total_limit{};
  bool save_on_each_node = false;
  StateDictType state_dict_type{};
  bool async_save = false;
  std::optional<bool> save_frozen_weights{};
};

/// What overrides autocast's rules.
struct CastSettings {
  std::vector<std::string> white_list{};
  std::vector<std::string> black_list{};
  std::vector<std::string> black_weights{};
  bool needs_guard = false;
  bool promotes = true;

  [[nodiscard]] bool has_lists() const {
    return !white_list.empty() || !black_list.empty() || !black_weights.empty() || !promotes;
  }
};

struct QatSettings {
  bool enabled = false;
  int64_t weight_bits = 0;
  int64_t activation_bits = 0;
  bool is_channel_wise = false;
  std::vector<std::string> skipped{};
};

struct Fp8Settings {
  Fp8Format format{};
  /// Scales are divided by 2 to this power.
  int64_t margin = 0;
  /// For a layer's result, its input's gradient and its weight's gradient.
  std::array<bool, 3> keeps_16_bits{};
  bool acts_in_evaluation = false;
};

/// How tensor parallelism cuts a linear layer or an embedding.
enum class CutStyle : std::uint8_t { Automatic, Columns, Rows, Whole };

struct ModelParallelSettings {
  int64_t tensor_size = 1;
  bool sequence_parallel = false;
  bool vocab_parallel_embedding = false;
  bool vocab_parallel_loss = false;
  int64_t pipeline_size = 1;
  int64_t stages_per_rank = 1;
  PipelineSchedule schedule{};
  int64_t micro_batches = 1;
  /// By patterns of module names. A later entry overrides an earlier one.
  std::vector<std::pair<std::string, CutStyle>> tensor_plan{};
  std::vector<std::string> split_points{};
  /// `cp_size` and `sp_size`. At most one is above 1.
  int64_t context_size = 1;
  int64_t ulysses_size = 1;
  ContextCommStrategy context_strategy{};

  /// The ranks that divide each sequence, and the key that says so.
  [[nodiscard]] int64_t sequence_ranks() const { return context_size * ulysses_size; }
  [[nodiscard]] const char* sequence_key() const {
    return ulysses_size > 1 ? "sp_size" : "cp_size";
  }
};

struct TrackingSettings {
  std::vector<LoggerType> log_with{};
  std::filesystem::path logging_dir{};
  LogLevel log_level{};
};

/// What a DeepSpeed file says of the program's optimizer, schedule and batches, by keys such as
/// "optimizer.params.lr". It holds only what the file states.
using DeepSpeedClaims = std::map<std::string, std::string, std::less<>>;

/// The strategy's ZeRO stage, from 0 to 3.
int zero_stage(ShardingStrategy strategy);

/// The sizes of the mesh's axes, in the order of `Axis`. `hosts` has a number for each rank's host.
/// Throws if the settings do not fit that many ranks.
std::array<int, 5> choose_mesh(const ShardingSettings& sharding, const ModelParallelSettings& model,
                               const std::vector<int64_t>& hosts);

/// `Options` with the launcher's choices and the schema's defaults filled in.
struct Settings {
  int64_t gradient_accumulation_steps = 0;
  double gradient_clipping = 0;
  bool sync_with_dataloader = false;
  bool broadcast_buffers = false;
  double bucket_cap_mb = 0;
  std::optional<bool> overlap_communication{};
  Transport transport{};
  Seconds timeout{};
  std::optional<uint64_t> seed{};
  PrecisionType mixed_precision{};
  AmpLevel amp_level{};
  ScalerSettings scaler{};
  CastSettings casts{};
  Fp8Settings fp8{};
  QatSettings qat{};
  Quantization quantize_frozen{};
  bool sum_over_ranks = false;
  bool sum_over_micro_batches = false;
  std::optional<bool> activation_checkpointing{};
  std::vector<int64_t> no_recompute_segments{};
  std::vector<std::string> recompute_modules{};
  bool print_plan = false;
  bool sync_batch_norm = false;
  bool compile = false;
  DDPCommunicationHookType comm_hook{};
  int64_t power_sgd_rank = 0;
  int64_t power_sgd_start = 0;
  ShardingSettings sharding{};
  ModelParallelSettings model_parallel{};
  CheckpointSettings checkpoints{};
  TrackingSettings tracking{};
  DeviceSettings device{};
  bool debug = false;
  DeepSpeedClaims deepspeed{};
  /// A prepared loader joins this many of its batches into one, as under Megatron.
  int64_t joined_batches = 1;

  /// All settings that ranks must agree on, as text to compare.
  std::string description{};
};

/// Throws if a value is out of range, or asks for something that accel lacks.
Settings resolve_settings(const Options& options, const Environment& environment);

/// The log level of a process that has no `Accelerator`.
LogLevel resolve_log_level(const Environment& environment);

/// Adds an error for each training key whose value has the right type but is out of range.
void check_ranges(Config& config);

}  // namespace accel::detail
