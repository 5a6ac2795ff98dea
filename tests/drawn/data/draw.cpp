#include <numeric>

#include "drawn/data/program.hpp"
#include "drawn/dice.hpp"

namespace accel::tests::drawn {
namespace {

// Draws only programs whose result the manual settles, up to an order that it leaves open.
class DataDrawer : Dice {
 public:
  DataDrawer(uint64_t seed, int ranks) : Dice(seed), ranks_(ranks) {
    program_.training.seed = seed;
    for (int count = 2; count <= ranks; ++count) divisible_ = std::lcm(divisible_, count);
  }

  DataProgram draw() {
    draw_training();
    data_.split_batches = one_in(3);
    program_.first_job = draw_job(one_in(5) ? 1 + static_cast<int>(below(ranks_)) : ranks_);
    draw_source();
    draw_options();
    // Ranks that share another job's parts have code of their own, which chance alone seldom
    // reaches.
    if (data_.pre_sharded && data_.reset == StreamReset::WithContext) {
      restarts_one_in_ = 1;
      if (program_.training.seed % 4 != 0) data_.length *= 3;
    }
    // Only full batches weigh a second loader's samples equally.
    if (data_.drop_last && one_in(2)) draw_replay();
    draw_passes();
    return program_;
  }

 private:
  void draw_training() {
    Program& training = program_.training;
    training.precision = one_in(4) ? Precision::ExactScaled : Precision::Exact;
    training.accumulation_steps = among({1, 1, 2, 3});
    training.rule = among({Rule::Sgd, Rule::Momentum, Rule::AdamW});
    training.has_batch_norm = one_in(3);
    training.flattens = one_in(2);
    training.calls_accumulate = one_in(2);
    using enum DataLoss;
    if (one_in(2))
      program_.loss =
          among({CrossEntropy, GatheredContrast, GatheredSpread, GatheredTwice, GatheredPrototype});
    // BatchNorm would count the gathered rows once per rank.
    if (program_.loss == GatheredTwice) training.has_batch_norm = false;
  }

  JobPlan draw_job(int ranks) {
    return {.launch = draw_launch(),
            .ranks = ranks,
            .batch_size = data_.split_batches ? divisible_ * (1 + below(2)) : 1 + below(4),
            .workers = among({0, 0, 1, 3})};
  }

  void draw_source() {
    using enum SourceKind;
    const JobPlan& job = program_.first_job;
    const int64_t batch = job.batch_size * (data_.split_batches ? 1 : job.ranks);
    const int64_t full = batch * (1 + below(5));
    data_.length = one_in(5) ? among<int64_t>({0, 1, job.ranks - 1, batch - 1})
                             : full + among<int64_t>({0, 1, below(batch), below(batch)});
    data_.source = among({Tensor, Dataset, Sampler, Sampler, Stream, Stream, Stream, Stream});
    data_.pre_sharded = one_in(data_.source == Stream ? 3 : 5);
    if (data_.source == Stream) {
      data_.reset = among({StreamReset::None, StreamReset::Plain, StreamReset::WithContext,
                           StreamReset::WithContext});
    }
    if (data_.source != Stream || data_.reset == StreamReset::WithContext)
      data_.shuffles = one_in(data_.source <= Dataset ? 2 : 4);
    if (!one_in(4)) data_.seed = below(1000);
    if (data_.source == Sampler && data_.split_batches) data_.pre_sharded = false;
    if (data_.pre_sharded) {
      data_.crowding = among({0, 0, 2, 5});
      data_.crowded_part = below(ranks_);
    }
    if (data_.source == Stream || (data_.source == Sampler && !data_.shuffles)) draw_own_source();
  }

  void draw_own_source() {
    const bool is_sampler = data_.source == SourceKind::Sampler;
    data_.has_state = one_in(2);
    data_.is_endless = one_in(5) && (!is_sampler || (!data_.pre_sharded && data_.length > 0));
    // The state of a rank's own part ends with that number of ranks.
    const bool keeps_state = data_.has_state && !data_.pre_sharded;
    data_.counts_resets = keeps_state && data_.reset == StreamReset::Plain;
    data_.repeats = !keeps_state || data_.reset != StreamReset::None || !one_in(2);
    data_.chooses_sizes = is_sampler && !data_.pre_sharded && one_in(2);
  }

  void draw_options() {
    if (one_in(3)) data_.dispatch_batches = !data_.pre_sharded && one_in(2);
    if (one_in(3)) data_.even_batches = true;
    // Nothing says where a stream without reset goes on if other ranks have cut its epoch short.
    const bool may_drop =
        !data_.chooses_sizes && (!data_.pre_sharded || data_.reset != StreamReset::None);
    data_.drop_last = may_drop && one_in(3);
    // prepare() would draw a million samples to count a dispatched sampler's batches.
    const bool needs_steps = data_.is_endless && (data_.dispatch_batches == true || !one_in(3));
    if (needs_steps || one_in(6)) data_.steps_per_epoch = 1 + below(5);
    if (one_in(3)) data_.collation = Collation::Struct;
    const bool sends = data_.dispatch_batches.value_or(data_.source == SourceKind::Stream);
    if (one_in(sends && !data_.pre_sharded ? 40 : 5)) data_.collation = Collation::Sealed;
    // A rank pads batches that cannot be sent with older samples of its own. A layer that only
    // those reach gets zeros in place of no gradient, which only plain SGD cannot tell apart.
    if (data_.pre_sharded && data_.collation == Collation::Sealed)
      program_.training.rule = Rule::Sgd;
  }

  void draw_replay() {
    program_.replay = among({Replay::AfterDrawing, Replay::BeforeDrawing});
    program_.replay_batch_size = 2 * divisible_;
    program_.replay_data = {
        .length = program_.replay_batch_size + below(3 * program_.replay_batch_size),
        .shuffles = one_in(2),
        .seed = below(1000),
        .split_batches = true,
        .drop_last = true};
  }

  void draw_passes() {
    const bool must_leave = data_.is_endless && !data_.steps_per_epoch;
    JobPlan job = program_.first_job;
    for (int64_t left = 2 + below(4); left-- > 0;) {
      PassPlan pass{.batches = 1 + below(4)};
      if (must_leave || (left > 0 && !one_in(3)))
        pass.exit = among({Exit::Break, Exit::Stop, left > 0 ? Exit::SaveAndDie : Exit::Break});
      if (pass.exit == Exit::SaveAndDie || (left > 0 && one_in(restarts_one_in_)))
        pass.restart = job = draw_next_job(job);
      program_.passes.push_back(pass);
    }
  }

  JobPlan draw_next_job(const JobPlan& last) {
    // Nothing says exactly which samples drop_last drops where ranks share another job's parts, so
    // the oracle can follow only one such change, and must see the data's end. Batches are then
    // uneven, which a second loader's must not meet.
    const bool shares_parts = data_.pre_sharded && data_.reset == StreamReset::WithContext;
    const bool is_fixed = shares_parts && data_.drop_last &&
                          (data_.steps_per_epoch || program_.replay != Replay::None ||
                           last.ranks != program_.first_job.ranks);
    const bool stays = is_fixed || (data_.pre_sharded && !shares_parts && !one_in(4));
    JobPlan job = draw_job(stays ? last.ranks : 1 + static_cast<int>(below(ranks_)));
    if (is_fixed || !one_in(4)) job.batch_size = last.batch_size;
    return job;
  }

  int ranks_;
  // By every number of ranks.
  int64_t divisible_ = 1;
  int64_t restarts_one_in_ = 3;
  DataProgram program_;
  DataPlan& data_ = program_.data;
};

}  // namespace

DataProgram draw_data_program(uint64_t seed, int ranks) { return DataDrawer(seed, ranks).draw(); }

}  // namespace accel::tests::drawn
