#include "data/loader.hpp"

#include <algorithm>
#include <numeric>

#include "base/report.hpp"
#include "data/active_passes.hpp"
#include "state/random_streams.hpp"
#include "torch_internals/profiler.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view load_failure = "a DataLoader's failure, ";

int64_t backward_calls_of(const LoaderContext& context) {
  return context.passes ? context.passes->backward_calls() : 0;
}

}  // namespace

Loader::Loader(Source source, DataLoaderOptions options)
    : setup_(std::move(source), std::move(options)),
      position_{.seed = setup_.options().seed.value_or(shared_seed())} {}

void Loader::prepare(LoaderContext context, int64_t updates) {
  if (context.passes == setup_.context().passes) return;
  if (const auto pass = pass_.lock()) pass->close();
  apply_pending_moves();
  setup_.join(std::move(context));
  if (feed_ || position_.parts != setup_.parts()) rewind();
  choose_seeds(updates);
  number_ = setup_.context().passes->add_loader(weak_from_this());
  setup_.agree_on_size(position_);
}

// Loaders that are alive together must not move in step. One that is made anew for each epoch keeps
// the seed of its order, but gets new random numbers for its samples.
void Loader::choose_seeds(int64_t updates) {
  const auto& chosen = setup_.options().seed;
  const uint64_t base = chosen.value_or(shared_seed());
  const auto others =
      chosen ? std::vector<std::shared_ptr<Loader>>() : setup_.context().passes->loaders();
  std::pair<uint64_t, uint64_t> seeds(base, mix_seed(~base, chosen ? 0 : updates));
  auto& [order, draws] = seeds;
  const auto has_order = [&](const auto& other) {
    return other->setup_.has_random_order() && other->position_.seed == seeds.first;
  };
  const auto has_draws = [&](const auto& other) {
    return other->position_.draw_seed == seeds.second;
  };
  while (setup_.has_random_order() && std::ranges::any_of(others, has_order))
    order = mix_seed(order, 0);
  while (std::ranges::any_of(others, has_draws)) draws = mix_seed(draws, 0);
  std::tie(position_.seed, position_.draw_seed) =
      decode<decltype(seeds)>(setup_.context().world->broadcast_bytes(encode(seeds), 0));
}

int64_t Loader::size() const {
  LoaderPosition start = position_;
  start.parts = setup_.parts();
  const int64_t size = setup_.count_batches(start, feed_.get());
  if (size < 0) {
    fail(
        "this DataLoader has no size(), because its data do not say how long they are, or do not "
        "end. Set steps_per_epoch.");
  }
  return size;
}

bool Loader::is_in_pass() const {
  const auto pass = pass_.lock();
  return pass && pass->is_open();
}

void Loader::set_epoch(int64_t epoch) {
  if (epoch < 0) fail("set_epoch() was given {}, but epochs count from 0", epoch);
  apply_pending_moves();
  if (epoch == position_.epoch && (feed_ || position_.has_begun() || position_.is_at_end)) return;
  if (epoch != position_.epoch) position_.sweep = epoch;
  position_.restarts = 0;
  if (std::exchange(position_.epoch, epoch) == epoch) return;
  if (is_in_pass()) {
    has_chosen_epoch_ = true;
    return;
  }
  position_.steps = 0;
  if (!setup_.cannot_start_over()) rewind();
}

int64_t Loader::real_rows() const {
  const auto pass = pass_.lock();
  const HeldBatch* held = pass ? pass->take_batch() : nullptr;
  if (held == nullptr) fail("real_rows() must be called inside the loop over the loader");
  return held->facts.rows;
}

void Loader::skip_first_batches(int64_t batches) {
  if (batches < 0) fail("skip_first_batches() was given {}, but must get 0 or more", batches);
  if (setup_.options().steps_per_epoch) {
    fail(
        "skip_first_batches() cannot find an epoch's start under steps_per_epoch. load_state() "
        "restores the loader's position by itself.");
  }
  apply_pending_moves();
  if (feed_ && !is_in_pass() && !setup_.cannot_start_over()) {
    position_.cursors = feed_->cursors();
    drop_feed();
  }
  batches_to_skip_ = batches;
}

void Loader::apply_pending_moves() {
  if (is_in_pass()) return;
  if (std::exchange(backward_calls_at_peek_, {}) == backward_calls_of(setup_.context()))
    position_ = pass_start_;
  if (!batches_to_skip_ || feed_) return;
  const int64_t batches = *batches_to_skip_;
  if (position_.has_begun() || position_.is_at_end) {
    rewind();
  } else if (position_.restarts > 0 && batches > 0) {
    --position_.restarts;  // The batches to skip are those of the pass that was left.
  }
  position_.cursors = setup_.own_cursors(position_);
  for (Cursor& cursor : position_.cursors) setup_.skip_rounds(cursor, batches);
  batches_to_skip_.reset();
}

void Loader::drop_feed() {
  feed_.reset();
  fetched_.reset();
  unchecked_step_.reset();
}

LoaderPosition Loader::position() {
  apply_pending_moves();
  LoaderPosition position = position_;
  position.samples = setup_.samples().value_or(-1);
  position.cursors = feed_ ? feed_->cursors() : setup_.own_cursors(position_);
  const auto stateful = setup_.own_state(position_);
  if (feed_ && position_.is_at_end) {
    feed_->pause();
    for (Cursor& cursor : position.cursors) {
      cursor = {.part = cursor.part,
                .place = cursor.place,
                .is_done = true,
                .state = stateful ? copy_state_of(*stateful) : c10::IValue()};
    }
  } else if (!feed_ && stateful && position.cursors.size() == 1) {
    Cursor& cursor = position.cursors[0];
    if (cursor.first_state.isNone() && !cursor.is_done)
      cursor.first_state = copy_state_of(*stateful);
  }
  return position;
}

void Loader::move_to(LoaderPosition position) {
  drop_feed();
  if (!position.draw_seed) position.draw_seed = position_.draw_seed;
  position_ = std::move(position);
  batches_to_skip_.reset();
  has_chosen_epoch_ = false;
  backward_calls_at_peek_.reset();
}

// A stream or sampler keeps the state that it has after the batches that the program had.
void Loader::rewind() {
  std::vector<Cursor> cursors = setup_.own_cursors(position_);
  if (feed_)
    cursors = setup_.is_stream() && !position_.is_at_end ? feed_->cursors() : decltype(cursors)();
  position_.cursors.clear();
  if (cursors.size() == 1 && position_.parts == setup_.parts()) {
    const Cursor& last = cursors[0];
    const bool is_exact = last.is_done || (setup_.is_stream() && last.state_place == last.place);
    if (last.place == 0 && !last.is_done) {
      position_.cursors = {{.part = last.part, .first_state = last.first_state}};
    } else if (is_exact || !feed_) {
      position_.cursors = {{.part = last.part, .first_state = last.state}};
    }
  }
  drop_feed();
  position_.parts = setup_.parts();
  position_.is_at_end = false;
  if (!setup_.options().steps_per_epoch) position_.steps = 0;
}

void Loader::end_sweep() {
  if (feed_) position_.is_at_end = true;
  rewind();
  ++position_.sweep;
  position_.restarts = 0;
}

std::shared_ptr<Pass> Loader::start_pass() {
  const auto earlier = pass_.lock();
  if (earlier) earlier->close();
  apply_pending_moves();
  may_end_unevenly_ = setup_.may_end_unevenly();
  auto pass = std::make_shared<Pass>(shared_from_this(), earlier.get());
  pass_ = pass;
  if (const auto& passes = setup_.context().passes) passes->add(pass);
  pass->fetch();
  // A stream without reset() that is under way can only skip by reading.
  for (auto left = std::exchange(batches_to_skip_, {}).value_or(0); left > 0 && pass->is_open();
       --left)
    pass->advance();
  if (pass->is_open()) {
    pass_start_ = position_;
    pass_start_.cursors = feed_->cursors();
  }
  return pass;
}

bool Loader::has_round() {
  const auto& steps = setup_.options().steps_per_epoch;
  if (steps ? position_.steps >= *steps : position_.is_at_end) return false;
  if (!feed_ && !position_.is_at_end) feed_ = setup_.open(position_);
  if (!steps || (feed_ && feed_->has_round())) return feed_->has_round();
  end_sweep();
  feed_ = setup_.open(position_);
  if (!feed_->has_round()) {
    fail(
        "this DataLoader's data have run out after {} of its {} steps_per_epoch, and give no "
        "batch when they start over",
        position_.steps, *steps);
  }
  return true;
}

Erased Loader::fetch() {
  if (!fetched_ && has_round()) {
    const auto& taken = fetched_.emplace(feed_->take());
    unchecked_step_ = fmt::format(
        "the next batch of a DataLoader, batch {} of epoch {} of loader #{}{}", position_.steps,
        position_.epoch, number_,
        position_.restarts > 0 ? fmt::format(" after {} break(s)", position_.restarts) : "");
    if (taken.error || !taken.own.batch) agree();
    if (const auto& upload = setup_.context().upload; upload && fetched_ && fetched_->own.batch)
      upload->finish(setup_.source().leaves(fetched_->own.batch));
  }
  return fetched_ ? fetched_->own.batch : nullptr;
}

void Loader::complete_epoch() {
  if (!setup_.options().steps_per_epoch) end_sweep();
  ++position_.epoch;
  position_.steps = 0;
  has_chosen_epoch_ = false;
}

void Loader::agree() {
  const auto place = std::exchange(unchecked_step_, {});
  if (!place) return;
  const std::exception_ptr error = fetched_ ? fetched_->error : nullptr;
  Communicator& ranks = feed_->ranks();
  const auto& passes = setup_.context().passes;
  try {
    if (passes && passes->are_ranks_in_step()) {
      ranks.require_same(
          error ? fmt::format("{}rank {}: {}", load_failure,
                              ranks.membership().job_ranks[ranks.rank()], reason_of(error))
                : *place,
          "The ranks are at different positions in their DataLoaders. All must begin and leave "
          "each loop together, and call set_epoch() alike.",
          {.next = StepPart::Forward});
    }
  } catch (const Mismatch& mismatch) {
    const auto failure = std::ranges::find_if(
        mismatch.calls(), [](const auto& call) { return call.starts_with(load_failure); });
    if (failure == mismatch.calls().end()) throw;
    if (!error) fail("a DataLoader has failed on {}", failure->substr(load_failure.size()));
  }
  if (error) std::rethrow_exception(error);
}

HeldBatch Loader::consume() {
  Delivery delivery = std::exchange(fetched_, {}).value_or(Delivery());
  feed_->commit();
  ++position_.steps;
  const auto& steps = setup_.options().steps_per_epoch;
  position_.is_at_end = !steps && !feed_->has_round();
  const auto& rows = delivery.rows;
  const auto [least, most] = std::ranges::minmax(rows);
  const BatchInHand facts{
      .loader = number_,
      .serial = ++batches_handed_out_,
      .is_last = steps ? position_.steps >= *steps : !feed_->has_own_batch(),
      .rows = rows[feed_->data_rank()],
      .mean_rows =
          std::accumulate(rows.begin(), rows.end(), 0.0) / static_cast<double>(rows.size()),
      .is_uneven = least != most,
      .padding_rows = delivery.own.padding_rows,
      .first_with_rows = static_cast<int>(
          std::ranges::find_if(rows, [](int64_t count) { return count > 0; }) - rows.begin())};
  const bool lacks_ranks = least == 0 && setup_.options().even_batches == false;
  return {.facts = facts,
          .rows = std::move(delivery.rows),
          .may_lack_ranks = may_end_unevenly_ || lacks_ranks};
}

void Loader::leave(Leaving how) {
  unchecked_step_.reset();
  const bool has_chosen_epoch = std::exchange(has_chosen_epoch_, false);
  if (!feed_) return;  // A load has moved the loader.
  const bool has_steps = setup_.options().steps_per_epoch.has_value();
  const bool goes_on = setup_.cannot_start_over() || (has_steps && !has_chosen_epoch);
  const bool can_return =
      !has_chosen_epoch && (!setup_.cannot_start_over() || setup_.source().state);
  if (how == Leaving::Peek && can_return)
    backward_calls_at_peek_ = backward_calls_of(setup_.context());
  if (how != Leaving::Stop || has_chosen_epoch) position_.steps = 0;
  if (how == Leaving::Error || (!goes_on && (how != Leaving::Stop || has_chosen_epoch))) {
    rewind();
    if (!has_chosen_epoch) ++position_.restarts;
  } else if (backward_calls_at_peek_) {
    position_.cursors = feed_->cursors();
    drop_feed();
  } else if (!has_steps) {
    feed_->pause();
  }
}

LoaderHandle::LoaderHandle(Source source, DataLoaderOptions options)
    : loader_(std::make_shared<Loader>(std::move(source), std::move(options))) {}

int64_t LoaderHandle::epoch() const { return loader_->epoch(); }
void LoaderHandle::set_epoch(int64_t epoch) const { loader_->set_epoch(epoch); }
int64_t LoaderHandle::size() const { return loader_->size(); }
int64_t LoaderHandle::real_rows() const { return loader_->real_rows(); }

std::shared_ptr<Pass> LoaderHandle::start_pass() const {
  const Span span(Phase::Data, "DataLoader");
  return loader_->start_pass();
}

void LoaderHandle::advance(Pass& pass) {
  const Span span(Phase::Data, "DataLoader");
  pass.advance();
}

bool LoaderHandle::has_ended(Pass& pass) { return pass.has_ended(); }
void* LoaderHandle::batch_of(Pass& pass) { return pass.batch(); }

}  // namespace accel::detail
