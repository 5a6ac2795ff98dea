#include "data/pass.hpp"

#include "base/report.hpp"
#include "data/active_passes.hpp"
#include "data/loader.hpp"

namespace accel::detail {

Pass::Pass(std::shared_ptr<Loader> loader, Pass* earlier)
    : loader_(std::move(loader)),
      passes_(loader_->setup().context().passes),
      begun_at_(passes_ ? passes_->clock() : 0) {
  if (earlier == nullptr || !earlier->held_) return;
  if (!earlier->is_loop_) hold(*earlier->held_);
  earlier->release_batch();
}

Pass::~Pass() {
  close();
  release_batch();
}

void Pass::close_on_error(const std::function<void()>& work) try { work(); } catch (...) {
  state_ = State::Closed;
  loader_->leave(Loader::Leaving::Error);
  release_batch();
  throw;
}

void Pass::fetch() {
  batch_.reset();
  is_taken_ = false;
  close_on_error([&] { batch_ = loader_->fetch(); });
  if (batch_) return;
  if (loader_->has_fetched()) tally_.add(loader_->consume().rows, 0, 0);  // Only others have rows.
  state_ = State::Finished;
  loader_->complete_epoch();
}

void Pass::close() {
  if (!is_open()) return;
  state_ = State::Closed;
  using enum Loader::Leaving;
  const auto how = is_loop_ || has_advanced_ ? Break : Peek;
  loader_->leave(keeps_place_ ? Stop : how);
}

void Pass::hold(HeldBatch held) {
  const bool is_empty = held.facts.rows == 0 && held.facts.padding_rows == 0;
  held_ = std::move(held);
  if (!passes_) return;
  if (!is_empty) empty_batch_.reset();
  if (is_empty && !empty_batch_) empty_batch_.emplace();
  if (random_scope_) return RandomScope::renew();
  random_scope_.emplace(RandomScope::Kind::Batch);
}

void Pass::release_batch() {
  held_.reset();
  random_scope_.reset();
  empty_batch_.reset();
  if (passes_ && (is_loop_ || has_advanced_)) passes_->note_end(std::exchange(tally_, {}));
}

const HeldBatch* Pass::take_batch() {
  if (is_open() && !is_taken_ && !loader_->has_fetched()) fetch();  // After a load.
  if (!is_open() || is_taken_) return held();
  is_taken_ = true;
  HeldBatch taken = loader_->consume();
  taken.taken_at = passes_ ? passes_->tick() : 0;
  tally_.add(taken.rows, taken.facts.rows, taken.facts.padding_rows);
  hold(std::move(taken));
  return held();
}

void Pass::advance() {
  is_used_ = true;
  if (state_ == State::Finished) return;
  if (!is_open()) {
    fail(
        "this pass over a DataLoader was ended by an error or by a newer pass over the same "
        "loader. A nested loop needs a loader of its own.");
  }
  close_on_error([&] { loader_->agree(); });
  take_batch();
  if (!is_open()) return;
  has_advanced_ = true;
  if (passes_ && is_loop_) passes_->note_step_of(*this);
  fetch();
  close_on_error([&] { loader_->agree(); });
}

// The first batch is agreed on here and not at `begin()`, so that one rank may peek at it.
bool Pass::has_ended() {
  if (!std::exchange(is_used_, true)) is_loop_ = !passes_ || passes_->clock() == begun_at_;
  if (is_open() && !is_taken_ && !loader_->has_fetched()) fetch();
  if (is_open()) close_on_error([&] { loader_->agree(); });
  if (is_loop_) {
    take_batch();
    if (state_ == State::Finished) release_batch();
  }
  return state_ == State::Finished;
}

void* Pass::batch() {
  is_used_ = true;
  take_batch();
  if (!batch_) fail("this iterator over a DataLoader is at its end, so it has no batch");
  return batch_.get();
}

}  // namespace accel::detail
