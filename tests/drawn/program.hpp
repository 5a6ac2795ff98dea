// A short training program, as plain data that a seed determines.
#pragma once

#include <accel/options.hpp>

#include <set>
#include <string>
#include <vector>

namespace accel::tests::drawn {

/// The exact ones keep the model in float64, which autocast leaves alone, so that a fault shows
/// however small it is. `ExactScaled` is fp16, of which only the loss scaler then acts.
enum class Precision : uint8_t { Exact, ExactScaled, Bf16, Bf16O2, Fp16, Fp16O2 };

enum class Optimizers : uint8_t {
  One,
  OneForTheHead,  ///< A second one trains the head.
  Gan,            ///< A second one trains a critic, which the generator's loss also reaches.
  GanFreezingTheCritic,
};

enum class Rule : uint8_t { Sgd, Momentum, Adam, AdamW, RmsProp };
enum class Clearing : uint8_t { Optimizer, OptimizerToZeros, Module };
enum class Clipping : uint8_t { None, Norm, MaxNorm, Value, ByOption };

/// A copy of the model that follows it slowly. A target also enters the loss.
enum class Average : uint8_t { None, Registered, Prepared, Target };

/// What the loop does only `if (accelerator.sync_gradients())`.
enum class Guarded : uint8_t { Nothing, Step, StepAndClearing };

enum class Feed : uint8_t {
  Loader,    ///< The end of an epoch cuts a window short.
  Even,      ///< Each rank slices its own rows.
  Weighted,  ///< Likewise in unequal numbers, with `backward(loss, rows)`.
};

/// The settings that must not change the result. A restart draws new ones.
struct Launch {
  ShardingStrategy strategy = ShardingStrategy::NO_SHARD;
  bool has_small_units = false;
  bool overlaps = false;
  bool shards_checkpoints = false;
  bool saves_asynchronously = false;
};

/// What a restarted program leaves until after `resume()`.
enum class Late : uint8_t { Nothing, Optimizers, Groups };

struct Action {
  enum class Kind : uint8_t {
    // These change the structure, so a restarted program repeats them.
    Freeze,
    Thaw,
    AddGroup,  ///< Thaws a layer that no optimizer has, and gives it to one.
    AddGain,   ///< Gives an optimizer a new tensor, by which the output is multiplied.
    ReplaceHeadInNewGroup,
    ReplaceHeadWithNewOptimizers,
    // These do not.
    ShrinkWeights,
    AdoptAverage,
    Evaluate,
    EvaluateOnOneRank,
    ReadWeights,
    Restart,  ///< Saves, builds everything anew with another `Accelerator`, and resumes.
  };

  Kind kind = Kind::Evaluate;
  std::string layer{};
  /// After a new head: whether the model is prepared again, so ranks may initialise it differently.
  bool prepares_again = false;
  /// Of a restart.
  Launch launch{};
  Late late = Late::Nothing;
};

/// What a window's last micro-batch does about the update.
enum class Ending : uint8_t {
  Step,
  Overflow,      ///< Gradients overflow on rank 0, so the scaler must skip the step.
  SkipAndClear,  ///< The program does not call `step`.
  SkipAndKeep,   ///< Nor `zero_grad`, so the next update has these gradients too.
};

struct MicroBatch {
  /// Consecutive samples, over all ranks.
  int64_t first_sample = 0;
  int64_t samples = 0;
  /// How many of them each rank takes, if there is no loader.
  std::vector<int64_t> rows{};
  /// Its part of the rows, or of the labels, of its window.
  double share = 1;
  bool opens = true;
  bool closes = true;
  Ending ending = Ending::Step;
  std::vector<Action> then{};
};

struct Program {
  uint64_t seed = 0;
  Launch launch{};
  Precision precision = Precision::Exact;
  int64_t accumulation_steps = 1;
  Feed feed = Feed::Even;
  int64_t samples_per_epoch = 0;
  Optimizers optimizers = Optimizers::One;
  Rule rule = Rule::Sgd;
  Clearing clearing = Clearing::Optimizer;
  Clipping clipping = Clipping::None;
  Average average = Average::None;
  Guarded guarded = Guarded::Nothing;
  bool has_batch_norm = false;
  /// The model starts with `x.view({x.size(0), -1})`.
  bool flattens = false;
  /// The loss is a `cross_entropy` that ignores the samples without a label.
  bool classifies = false;
  bool has_scheduler = false;
  bool calls_accumulate = true;
  /// `zero_grad` comes before `backward`, rather than after `step`.
  bool clears_first = false;
  /// Each of a loss's two terms has its own `backward`.
  bool splits_loss = false;
  /// `model->forward(x)`, rather than `model(x)`.
  bool calls_forward = false;
  /// These layers start frozen and in no optimizer.
  std::set<std::string> left_out{};
  std::vector<MicroBatch> micro_batches{};

  [[nodiscard]] bool is_gan() const { return optimizers >= Optimizers::Gan; }
  [[nodiscard]] bool is_exact() const { return precision <= Precision::ExactScaled; }
  [[nodiscard]] PrecisionType mixed_precision() const;
};

constexpr int64_t rows_per_rank = 4;
constexpr int64_t sample_count = 512;
/// The samples whose numbers are multiples of this have no label.
constexpr int64_t unlabelled_every = 3;

/// The same on every platform.
Program draw_program(uint64_t seed, int ranks);

std::string name_of(Precision precision);
std::string text_of(const Launch& launch);
/// The settings, and then a line for each micro-batch and action.
std::string text_of(const Program& program);

}  // namespace accel::tests::drawn
