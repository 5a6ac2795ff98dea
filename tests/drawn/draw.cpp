#include <numeric>

#include "drawn/dice.hpp"

namespace accel::tests::drawn {
namespace {

// Draws only programs that have one right result in plain LibTorch.
class Drawer : Dice {
 public:
  Drawer(uint64_t seed, int ranks) : Dice(seed), ranks_(ranks) { program_.seed = seed; }

  Program draw() {
    draw_settings();
    for (int64_t windows = 3 + below(3); windows > 0; --windows) draw_window();
    return program_;
  }

 private:
  using Kind = Action::Kind;

  void draw_settings() {
    Program& p = program_;
    p.launch = draw_launch();
    p.precision = among({Precision::Exact, Precision::Exact, Precision::ExactScaled,
                         Precision::Bf16, Precision::Bf16O2, Precision::Fp16, Precision::Fp16O2});
    p.accumulation_steps = 1 + below(3);
    p.feed = among({Feed::Loader, Feed::Loader, Feed::Even, Feed::Weighted});
    batches_per_epoch_ = 3 + below(4);
    p.optimizers = among({Optimizers::One, Optimizers::One, Optimizers::OneForTheHead,
                          Optimizers::Gan, Optimizers::GanFreezingTheCritic});
    p.rule =
        among({Rule::Sgd, Rule::Momentum, Rule::Momentum, Rule::Adam, Rule::AdamW, Rule::RmsProp});
    p.clearing = one_in(3) ? Clearing::OptimizerToZeros : Clearing::Optimizer;
    if (one_in(p.accumulation_steps == 1 ? 3 : 10)) p.clearing = Clearing::Module;
    if (one_in(2))
      p.clipping = among({Clipping::Norm, Clipping::MaxNorm, Clipping::Value, Clipping::ByOption});
    if (one_in(2)) p.average = among({Average::Registered, Average::Prepared, Average::Target});
    p.has_batch_norm = one_in(3);
    p.has_scheduler = one_in(3);
    p.calls_accumulate = !one_in(3);
    p.clears_first = one_in(2);
    // In a GAN, it is step() that says which gradients zero_grad() must keep.
    if (one_in(4) && !p.is_gan())
      p.guarded = p.clears_first || p.seed % 3 == 0 ? Guarded::Step : Guarded::StepAndClearing;
    p.splits_loss = one_in(3);
    p.calls_forward = one_in(4);
    p.classifies = !p.is_gan() && p.feed != Feed::Weighted && !p.splits_loss && one_in(3);
    for (const char* layer : {"body", "rare"}) {
      if (one_in(3)) p.left_out.insert(layer);
    }
    left_out_ = frozen_ = p.left_out;
    p.samples_per_epoch = ((batches_per_epoch_ - 1) * batch_size()) + last_batch_size();
  }

  [[nodiscard]] int64_t batch_size() const { return rows_per_rank * ranks_; }

  [[nodiscard]] int64_t last_batch_size() const {
    const Program& p = program_;
    // Of two samples, one has a label. BatchNorm over a few rows magnifies 16-bit rounding.
    int64_t least = p.classifies || p.has_batch_norm ? 2 : 1;
    if (p.has_batch_norm && !p.is_exact()) least = batch_size() - 1;
    return least + Dice(~p.seed).below(batch_size() - least + 1);
  }

  void draw_window() {
    const bool has_loader = program_.feed == Feed::Loader;
    int64_t length = program_.accumulation_steps;
    if (has_loader) length = std::min(length, batches_per_epoch_ - place_in_epoch());
    const size_t first = program_.micro_batches.size();
    double window_items = 0;
    for (int64_t index = 0; index < length; ++index) {
      MicroBatch batch{
          .first_sample = has_loader ? place_in_epoch() * batch_size() : below(sample_count / 2),
          .rows = draw_rows(),
          .opens = index == 0,
          .closes = index == length - 1};
      batch.samples = has_loader
                          ? std::min(batch_size(), program_.samples_per_epoch - batch.first_sample)
                          : std::reduce(batch.rows.begin(), batch.rows.end());
      batch.share = count_items(batch);
      window_items += batch.share;
      if (batch.closes && first > 0) batch.ending = draw_ending();
      for (int64_t tries = batch.closes ? below(4) : below(2); tries > 0; --tries) {
        if (const auto action = draw_action(batch)) batch.then.push_back(*action);
      }
      program_.micro_batches.push_back(batch);
    }
    for (size_t index = first; index < program_.micro_batches.size(); ++index)
      program_.micro_batches[index].share /= window_items;
  }

  [[nodiscard]] double count_items(const MicroBatch& batch) const {
    const int64_t end = batch.first_sample + batch.samples;
    double items = 0;
    for (int64_t sample = batch.first_sample; sample < end; ++sample) {
      if (!program_.classifies || sample % unlabelled_every != 0) ++items;
    }
    return items;
  }

  [[nodiscard]] int64_t place_in_epoch() const {
    return std::ssize(program_.micro_batches) % batches_per_epoch_;
  }

  std::vector<int64_t> draw_rows() {
    if (program_.feed == Feed::Loader) return {};
    std::vector<int64_t> rows(ranks_, rows_per_rank);
    if (program_.feed != Feed::Weighted) return rows;
    for (int64_t& count : rows) count = below(8);
    rows[0] += 5;
    // LibTorch's BatchNorm throws on a single row, before accel sees the call.
    if (program_.has_batch_norm) std::ranges::replace(rows, 1, 2);
    return rows;
  }

  Ending draw_ending() {
    const bool scales = program_.mixed_precision() == PrecisionType::FP16;
    // A NaN in a gradient that nothing clears would spoil all later clipping.
    if (scales && !trains_without_optimizer_ && one_in(5)) return Ending::Overflow;
    if (!one_in(6)) return Ending::Step;
    const bool may_keep = !program_.clears_first && !program_.is_gan();
    return may_keep && one_in(3) ? Ending::SkipAndKeep : Ending::SkipAndClear;
  }

  std::optional<Action> draw_action(const MicroBatch& batch) {
    Action action{.kind = batch.closes
                              ? among({Kind::Freeze, Kind::Freeze, Kind::Thaw, Kind::AddGroup,
                                       Kind::AddGain, Kind::ReplaceHeadInNewGroup,
                                       Kind::ReplaceHeadWithNewOptimizers, Kind::ShrinkWeights,
                                       Kind::AdoptAverage, Kind::Evaluate, Kind::EvaluateOnOneRank,
                                       Kind::ReadWeights, Kind::Restart, Kind::Restart})
                              : among({Kind::Freeze, Kind::Evaluate, Kind::EvaluateOnOneRank,
                                       Kind::ReadWeights, Kind::Restart})};
    const std::string layer = among({"body", "rare", "norm", "head"});
    switch (action.kind) {
      case Kind::Freeze:
      case Kind::Thaw:
      case Kind::AddGroup:
        return change_layer(action.kind, layer);
      case Kind::AddGain:
        if (std::exchange(has_gain_, true)) return std::nullopt;
        break;
      case Kind::ReplaceHeadInNewGroup:
      case Kind::ReplaceHeadWithNewOptimizers:
        // model->zero_grad() would not reach the old head, whose NaN would stop all later updates.
        if (batch.ending == Ending::Overflow && program_.clearing == Clearing::Module)
          return std::nullopt;
        frozen_.erase("head");
        has_new_head_ = true;
        action.prepares_again = one_in(2);
        break;
      case Kind::AdoptAverage:
        if (program_.average == Average::None) return std::nullopt;
        break;
      case Kind::Restart:
        if (!batch.closes && !one_in(4)) return std::nullopt;
        action.launch = one_in(2) ? program_.launch : draw_launch();
        action.late = among({Late::Nothing, Late::Optimizers, Late::Groups});
        if (action.late == Late::Groups && (has_gain_ || has_new_head_))
          action.late = Late::Nothing;
        break;
      default:
        break;
    }
    return action;
  }

  // Freezing a frozen layer thaws it, and thawing or adding takes a layer to which that applies.
  std::optional<Action> change_layer(Kind kind, std::string layer) {
    if (kind != Kind::Freeze) {
      const auto& candidates = kind == Kind::Thaw ? frozen_ : left_out_;
      if (candidates.empty()) return std::nullopt;
      layer = *std::next(candidates.begin(), below(candidates.size()));
    } else if (frozen_.contains(layer)) {
      kind = Kind::Thaw;
    }
    if (layer == "norm" && !program_.has_batch_norm) return std::nullopt;
    // The scaler cannot tell that an optimizer without gradients should skip its step.
    if (layer == "head" && program_.optimizers == Optimizers::OneForTheHead) return std::nullopt;
    if (kind == Kind::Freeze) {
      frozen_.insert(layer);
    } else {
      frozen_.erase(layer);
    }
    if (kind == Kind::AddGroup) left_out_.erase(layer);
    if (kind == Kind::Thaw && left_out_.contains(layer)) trains_without_optimizer_ = true;
    return Action{.kind = kind, .layer = layer};
  }

  int ranks_;
  int64_t batches_per_epoch_ = 0;
  Program program_;
  std::set<std::string> frozen_;
  std::set<std::string> left_out_;
  bool has_gain_ = false;
  bool has_new_head_ = false;
  bool trains_without_optimizer_ = false;
};

}  // namespace

PrecisionType Program::mixed_precision() const {
  if (precision == Precision::Exact) return PrecisionType::NO;
  const bool is_bf16 = precision == Precision::Bf16 || precision == Precision::Bf16O2;
  return is_bf16 ? PrecisionType::BF16 : PrecisionType::FP16;
}

Program draw_program(uint64_t seed, int ranks) { return Drawer(seed, ranks).draw(); }

}  // namespace accel::tests::drawn
