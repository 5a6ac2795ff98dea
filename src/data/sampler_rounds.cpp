// Rounds in the order of a LibTorch sampler, which is drawn from only as far as needed.
#include <torch/data/samplers/distributed.h>
#include <torch/data/samplers/random.h>

#include <deque>

#include "base/report.hpp"
#include "data/rounds.hpp"
#include "torch_internals/generators.hpp"
#include "torch_internals/random_operators.hpp"

namespace accel::detail {
namespace {

using torch::data::samplers::DistributedSampler;
using Indices = std::vector<size_t>;

// One sweep of a sampler's batches.
class SamplerSweep {
 public:
  explicit SamplerSweep(const CutterRequest& request)
      : sampler_(*request.options->sampler),
        batch_size_(request.options->batch_size),
        dataset_size_(request.source->size()),
        generator_(make_generator(request.start.order_seed(request.start.cursors.at(0).part))) {
    const Cursor& cursor = request.start.cursors[0];
    has_ended_ = cursor.is_done;
    if (has_ended_) return;
    if (auto* distributed = dynamic_cast<DistributedSampler<>*>(&sampler_)) {
      constexpr int64_t epochs_per_restart = int64_t{1} << 20;
      distributed->set_epoch(request.start.sweep + (request.start.restarts * epochs_per_restart));
    }
    const ThreadGenerator seeded([this] { return generator_; });
    sampler_.reset(std::nullopt);
    go_to(cursor);
    for (int64_t batch = 0; batch < cursor.batches_to_skip && has_batch(); ++batch)
      skipped_ += std::ssize(take());
  }

  [[nodiscard]] int64_t skipped() const { return skipped_; }
  [[nodiscard]] const std::deque<Indices>& waiting() const { return waiting_; }

  bool has_batch() { return !waiting_.empty() || draw_to_waiting(); }

  Indices take() {
    Indices batch = std::move(waiting_.front());
    waiting_.pop_front();
    return batch;
  }

  // Draws all that is left. One that goes far beyond the dataset's size counts as endless.
  int64_t count_batches(const BatchPlan& plan, int64_t rank, bool splits) {
    const auto most = static_cast<int64_t>((16 * dataset_size_.value_or(1 << 22)) + (1 << 20));
    while (draw_to_waiting()) {
      if (samples_ > most) return -1;
    }
    if (is_regular_) return plan.batches_of(rank, samples_);
    return splits ? batches_
                  : BatchPlan{.ranks = plan.ranks, .tail = plan.tail}.batches_of(rank, batches_);
  }

 private:
  // The draws are repeated before the state is loaded, since a sampler's `save` may leave out what
  // `reset` and `next` compute.
  void go_to(const Cursor& cursor) {
    const int64_t target = cursor.state.isNone() ? cursor.place : cursor.state_place;
    Indices last;
    while (samples_ < target && !has_ended_) {
      last = draw(std::min(batch_size_, target - samples_));
      last_size_ = batch_size_;
    }
    if (cursor.state.isNone()) {
      if (samples_ > target) waiting_.emplace_back(last.end() - (samples_ - target), last.end());
      return;
    }
    if (const auto state = state_of_sampler(sampler_)) restore_state(*state, cursor.state);
    has_ended_ = false;
    waiting_.assign(cursor.drawn.begin(), cursor.drawn.end());
    if (cursor.drawn_size != batch_size_) recut_waiting(cursor.drawn_size);
  }

  // For a job with another batch size. Batches whose sizes the sampler chose stay as they are.
  void recut_waiting(int64_t old_size) {
    const auto is_full = [&](const Indices& batch) { return std::ssize(batch) == old_size; };
    if (waiting_.empty() || !std::all_of(waiting_.begin(), waiting_.end() - 1, is_full)) return;
    for (const Indices& batch : std::exchange(waiting_, {})) {
      for (const size_t index : batch) {
        if (waiting_.empty() || std::ssize(waiting_.back()) == batch_size_) waiting_.emplace_back();
        waiting_.back().push_back(index);
      }
    }
    const int64_t missing = batch_size_ - std::ssize(waiting_.back());
    if (missing > 0) std::ranges::copy(draw(missing), std::back_inserter(waiting_.back()));
    last_size_ = std::ssize(waiting_.back());
  }

  bool draw_to_waiting() {
    if (Indices batch = draw(batch_size_); !batch.empty()) waiting_.push_back(std::move(batch));
    return !has_ended_;
  }

  Indices draw(int64_t size) {
    if (has_ended_) return {};
    const ThreadGenerator seeded([this] { return generator_; });
    Indices batch = sampler_.next(size).value_or(Indices());
    has_ended_ = batch.empty();
    if (has_ended_) return batch;
    if (const size_t index = std::ranges::max(batch); dataset_size_ && index >= *dataset_size_)
      fail("the sampler chose index {}, but the dataset has {} samples", index, *dataset_size_);
    is_regular_ = is_regular_ && last_size_ == batch_size_ && std::ssize(batch) <= batch_size_;
    last_size_ = std::ssize(batch);
    samples_ += last_size_;
    ++batches_;
    return batch;
  }

  torch::data::samplers::Sampler<>& sampler_;
  int64_t batch_size_;
  std::optional<size_t> dataset_size_;
  at::Generator generator_;
  std::deque<Indices> waiting_;
  bool has_ended_ = false;
  int64_t skipped_ = 0;
  // Totals of all draws so far. The draws are regular if all but the last are full batches.
  int64_t samples_ = 0;
  int64_t batches_ = 0;
  int64_t last_size_ = batch_size_;
  bool is_regular_ = true;
};

class SamplerCutter final : public Cutter {
 public:
  SamplerCutter(CutterRequest request, std::shared_ptr<Communicator> ranks)
      : request_(std::move(request)),
        ranks_(std::move(ranks)),
        place_(request_.start.cursors.at(0).place) {}

  std::optional<Round> next() override {
    if (has_failed_) return std::nullopt;
    Choice choice;
    std::exception_ptr error;
    if (ranks_->rank() == 0) {
      try {
        choice = choose();
      } catch (...) {
        error = std::current_exception();
        choice.error = reason_of(error);
      }
    }
    if (ranks_->size() > 1) {
      ranks_->require_same("the next indices of a DataLoader's sampler");
      choice = decode<Choice>(ranks_->broadcast_bytes(encode(choice), 0));
    }
    has_failed_ = choice.error.has_value();
    if (choice.error && !error) error = std::make_exception_ptr(Error(labelled(*choice.error)));
    if (error) return failed_round(request_.plan, error);
    return choice.rows.empty() ? std::nullopt : std::optional(make_round(std::move(choice)));
  }

  void complete(std::vector<Cursor>& cursors) const override {
    const auto stateful = state_of_sampler(*request_.options->sampler);
    if (!sweep_ || !stateful) return;
    Cursor& cursor = cursors.at(0);
    if (cursor.place == 0) return;
    cursor.state = copy_state_of(*stateful);
    cursor.drawn.clear();
    if (cursor.state.isNone()) return;
    for (const auto& [place, known] : live_rounds_) {
      const auto batches = place >= cursor.place ? known.lock() : nullptr;
      if (batches) cursor.drawn.insert(cursor.drawn.end(), batches->begin(), batches->end());
    }
    cursor.drawn.insert(cursor.drawn.end(), sweep_->waiting().begin(), sweep_->waiting().end());
    cursor.drawn_size = request_.options->batch_size;
    cursor.state_place = cursor.place;
    for (const Indices& batch : cursor.drawn) cursor.state_place += std::ssize(batch);
  }

  std::optional<int64_t> count_batches(int64_t rank) override {
    if (ranks_->rank() != 0) return std::nullopt;
    return sweep().count_batches(request_.plan, rank, request_.options->split_batches);
  }

 private:
  struct Choice {
    int64_t place = 0;
    std::vector<Indices> batches{};
    std::vector<int64_t> rows{};
    std::optional<std::string> error{};
  };

  SamplerSweep& sweep() {
    if (!sweep_) place_ += sweep_.emplace(request_).skipped();
    return *sweep_;
  }

  Choice choose() {
    const BatchPlan& plan = request_.plan;
    const bool splits = request_.options->split_batches;
    SamplerSweep& source = sweep();
    Choice choice{.place = place_};
    int64_t samples = 0;
    bool is_regular = true;
    while (std::ssize(choice.batches) < (splits ? 1 : plan.ranks) && source.has_batch()) {
      const int64_t size = std::ssize(choice.batches.emplace_back(source.take()));
      const int64_t full = request_.options->batch_size;
      is_regular = is_regular && (size == full || (size < full && !source.has_batch()));
      choice.rows.push_back(size);
      samples += size;
    }
    place_ += samples;
    if (is_regular) {
      choice.rows = plan.deal(samples);
      return choice;
    }
    // A batch whose size the sampler chose stays together, unless it is meant for all ranks, or is
    // a single row that BatchNorm would refuse.
    if (!splits && plan.tail == Tail::Drop && std::ssize(choice.rows) < plan.ranks) {
      choice.rows.clear();
    } else if (splits || (plan.avoids_single_rows && std::ranges::count(choice.rows, 1) > 0 &&
                          plan.tail != Tail::Keep)) {
      choice.rows =
          BatchPlan{plan.ranks, samples, Tail::Spread, plan.avoids_single_rows}.deal(samples);
    } else {
      choice.rows.resize(plan.ranks);
    }
    return choice;
  }

  Round make_round(Choice choice) {
    Indices indices;
    for (const Indices& batch : choice.batches)
      indices.insert(indices.end(), batch.begin(), batch.end());
    const Cursor& start = request_.start.cursors[0];
    const Cursor reached{.part = start.part,
                         .place = choice.place + std::ssize(indices),
                         .first_state = start.first_state};
    const auto batches = std::make_shared<std::vector<Indices>>(std::move(choice.batches));
    std::erase_if(live_rounds_, [](const auto& entry) { return entry.second.expired(); });
    live_rounds_.emplace_back(choice.place, batches);
    return {.rows = std::move(choice.rows),
            .make = [batches, make = read_indices(request_, choice.place, std::move(indices))](
                        std::span<const int64_t> rows) { return make(rows); },
            .reached = {reached}};
  }

  CutterRequest request_;
  std::shared_ptr<Communicator> ranks_;
  int64_t place_;
  std::optional<SamplerSweep> sweep_;
  // The batches of the rounds that are still alive, by their places.
  std::vector<std::pair<int64_t, std::weak_ptr<std::vector<Indices>>>> live_rounds_;
  bool has_failed_ = false;
};

}  // namespace

std::unique_ptr<Cutter> cut_by_sampler(CutterRequest request, std::shared_ptr<Communicator> ranks) {
  return std::make_unique<SamplerCutter>(std::move(request), std::move(ranks));
}

std::optional<Stateful> state_of_sampler(torch::data::samplers::Sampler<>& sampler) {
  if (typeid(sampler) == typeid(torch::data::samplers::RandomSampler)) return std::nullopt;
  return make_stateful(sampler);
}

}  // namespace accel::detail
