// The oracle: one process that reads lists of samples as docs/data.md describes. It knows the size
// of a global batch, but not which rank gets which rows.
#include <fmt/ranges.h>

#include "drawn/data/sources.hpp"

namespace accel::tests::drawn {
namespace {

class PlainReader {
 public:
  explicit PlainReader(const DataPlan& data) : data_(data) {}

  void start_job(int ranks, int64_t batch_size) {
    ranks_ = ranks;
    batch_size_ = batch_size * (data_.split_batches ? 1 : ranks);
  }

  [[nodiscard]] int64_t epoch() const { return epoch_; }

  /// Whether the pass goes on. `has_gone_on` says whether it did for the ranks.
  bool has_batch(bool has_gone_on) {
    if (data_.steps_per_epoch) return steps_ < *data_.steps_per_epoch;
    if (parts_.empty()) start_over();
    // Of each shared part, drop_last may drop anything less than a batch.
    const bool may_end = data_.drop_last && shares_parts() &&
                         std::ssize(std::ranges::max(parts_, {}, &Samples::size)) < batch_size_;
    if (has_samples() && (has_gone_on || !may_end)) return true;
    for (Samples& part : parts_) part.clear();  // drop_last
    return false;
  }

  /// `seen` is the batch that the ranks had.
  Samples take(const Samples& seen) {
    if (!parts_.empty() && !has_samples()) finish_data();
    if (parts_.empty()) start_over();
    if (!has_samples()) throw std::logic_error("there are no data for steps_per_epoch");
    ++steps_;
    return shares_parts() ? take_from_any_part(seen) : take_from_each_part(seen);
  }

  void end_pass() {
    if (!data_.steps_per_epoch) finish_data();
    steps_ = 0;
    ++epoch_;
  }

  void break_pass() {
    steps_ = 0;
    if (data_.steps_per_epoch || data_.reset == StreamReset::None) return;
    parts_.clear();
    was_left_ = true;
  }

 private:
  void finish_data() {
    parts_.clear();
    was_left_ = false;
    ++readings_;
  }

  void start_over() {
    if (data_.counts_resets) ++resets_;
    const int64_t count = data_.pre_sharded ? ranks_ : 1;
    const int64_t turn = data_.reset == StreamReset::WithContext ? readings_ : resets_;
    for (int64_t part = 0; part < count; ++part)
      parts_.push_back(list_samples(data_, part, count, turn));
    if (!data_.repeats && readings_ > 0) parts_ = {{}};
    place_ = 0;
    last_order_ = std::exchange(order_, {});
    const bool is_documented = data_.source <= SourceKind::Dataset && data_.seed && !was_left_ &&
                               !data_.pre_sharded && !data_.steps_per_epoch;
    is_order_open_ = data_.shuffles && !is_documented;
    if (data_.shuffles && is_documented) parts_ = {shuffled(parts_[0], *data_.seed + epoch_)};
  }

  // After a restart on another number of ranks.
  [[nodiscard]] bool shares_parts() const {
    return data_.pre_sharded && std::ssize(parts_) != ranks_;
  }

  [[nodiscard]] int64_t size_per_part() const {
    if (!data_.chooses_sizes) return batch_size_ / std::ssize(parts_);
    int64_t size = 0;
    for (int batch = 0; batch < (data_.split_batches ? 1 : ranks_); ++batch)
      size += chosen_size(place_ + size);
    return size;
  }

  [[nodiscard]] bool has_samples() const {
    const auto is_full = [&](const Samples& part) { return std::ssize(part) >= size_per_part(); };
    if (data_.drop_last && !shares_parts()) return std::ranges::all_of(parts_, is_full);
    return !std::ranges::all_of(parts_, &Samples::empty);
  }

  static bool remove(Samples& part, int64_t sample) {
    const auto found = std::ranges::find(part, sample);
    if (found == part.end()) return false;
    part.erase(found);
    return true;
  }

  Samples take_from_each_part(const Samples& seen) {
    const int64_t size = size_per_part();
    Samples batch;
    for (Samples& part : parts_) {
      for (int64_t row = 0; row < size && !part.empty(); ++row) {
        const bool follows = is_order_open_ && batch.size() < seen.size();
        batch.push_back(follows ? seen[batch.size()] : part.front());
        if (!remove(part, batch.back()))
          throw std::logic_error(fmt::format("{} has a sample that is not due", seen));
      }
    }
    place_ += std::ssize(batch);
    if (is_order_open_) require_new_order(batch);
    return batch;
  }

  Samples take_from_any_part(const Samples& seen) {
    if (seen.empty() || std::ssize(seen) > batch_size_)
      throw std::logic_error(fmt::format("{} is no batch of up to {}", seen, batch_size_));
    for (const int64_t sample : seen) {
      if (std::ranges::none_of(parts_, [&](Samples& part) { return remove(part, sample); }))
        throw std::logic_error(fmt::format("sample {} of {} is not due", sample, seen));
    }
    return seen;
  }

  void require_new_order(const Samples& batch) {
    constexpr size_t beyond_chance = 10;
    for (const int64_t sample : batch) {
      if (order_.size() < beyond_chance) order_.push_back(sample);
    }
    if (order_.size() == beyond_chance && data_.length >= 15 && order_ == last_order_)
      throw std::logic_error(fmt::format("two shuffles start with {}", order_));
  }

  DataPlan data_;
  int ranks_ = 1;
  int64_t batch_size_ = 1;
  // What is left of each part. There are none between two readings of the data.
  std::vector<Samples> parts_;
  bool is_order_open_ = false;
  bool was_left_ = false;
  // The first samples of this reading and of the one before.
  Samples order_, last_order_;
  int64_t place_ = 0;
  int64_t steps_ = 0;
  int64_t epoch_ = 0;
  int64_t readings_ = 0;
  int64_t resets_ = 0;
};

class PlainDataRun {
 public:
  PlainDataRun(const DataProgram& program, const Seen& seen)
      : program_(program),
        seen_(seen),
        objects_(program.training, 0),
        reader_(program.data),
        replay_(program.replay_data) {
    objects_.call_net = [this](const at::Tensor& input) { return objects_.net->forward(input); };
    replay_.start_job(1, program.replay_batch_size);
  }

  Expected run() {
    JobPlan job = program_.first_job;
    for (; pass_ < program_.passes.size(); ++pass_) {
      reader_.start_job(job.ranks, job.batch_size);
      run_pass(program_.passes[pass_]);
      job = program_.passes[pass_].restart.value_or(job);
    }
    auto state = objects_.net->named_parameters();
    state.update(objects_.net->named_buffers());
    for (const auto& item : state) {
      const at::Tensor value = item.value().detach().to(at::kDouble);
      expected_["at the end: " + item.key()] = {value, value.norm().item<double>()};
    }
    return expected_;
  }

 private:
  void run_pass(const PassPlan& plan) {
    batch_ = 0;
    for (bool goes_on = reader_.has_batch(!seen("the samples").empty()); goes_on; ++batch_) {
      expect("the epoch", {reader_.epoch()});
      accumulate(reader_.take(seen("the samples")));
      goes_on = reader_.has_batch(seen("end_of_dataloader()") == Samples{0});
      expect("end_of_dataloader()", {goes_on ? 0 : 1});
      const bool closes = !goes_on || window_batches_ == program_.training.accumulation_steps;
      expect("sync_gradients()", {closes ? 1 : 0});
      if (closes) update();
      if (!closes || plan.exit == Exit::AtTheEnd || batch_ + 1 < plan.batches) continue;
      if (plan.exit == Exit::Break) reader_.break_pass();
      return;
    }
    reader_.end_pass();
  }

  void accumulate(const Samples& samples) {
    expect("the samples", samples);
    expect("gather_for_metrics()", samples);
    if (objects_.net->norm) objects_.net->norm->train(seen("a single row").empty());
    if (!seen("a single row").empty()) expect("a single row", {1});
    at::Tensor loss = data_loss(objects_, program_.loss, at::tensor(samples), std::identity());
    if (program_.replay != Replay::None) {
      if (!replay_.has_batch(true)) replay_.end_pass();
      const Samples old = replay_.take({});
      expect("the second loader's samples", old);
      loss = loss + data_loss(objects_, DataLoss::Mean, at::tensor(old), {});
    }
    (loss * std::ssize(samples)).backward();
    window_samples_ += std::ssize(samples);
    ++window_batches_;
  }

  void update() {
    for (const at::Tensor& weight : objects_.net->parameters()) {
      if (weight.grad().defined()) weight.grad().div_(window_samples_);
    }
    window_batches_ = window_samples_ = 0;
    objects_.optimizers[0]->step();
    objects_.optimizers[0]->zero_grad();
  }

  [[nodiscard]] Samples seen(std::string_view what) const {
    const auto found = seen_.find(batch_label(pass_, batch_, what));
    if (found == seen_.end()) return {};
    const auto* first = found->second.const_data_ptr<int64_t>();
    return {first, first + found->second.numel()};
  }

  void expect(std::string_view what, const Samples& values) {
    const std::string label = batch_label(pass_, batch_, what);
    if (seen(what) != values)
      throw std::logic_error(fmt::format("{}: {} in place of {}", label, seen(what), values));
    expected_[label] = {at::tensor(values)};
  }

  const DataProgram& program_;
  const Seen& seen_;
  Objects objects_;
  PlainReader reader_, replay_;
  size_t pass_ = 0;
  int64_t batch_ = 0;
  int64_t window_batches_ = 0;
  int64_t window_samples_ = 0;
  Expected expected_;
};

}  // namespace

Expected run_in_plain_libtorch(const DataProgram& program, const Seen& seen) {
  return PlainDataRun(program, seen).run();
}

}  // namespace accel::tests::drawn
