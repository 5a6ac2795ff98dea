#include "data/pass.hpp"

#include "base/report.hpp"
#include "data/loader.hpp"

namespace accel::detail {

Pass::Pass(std::shared_ptr<Loader> loader, int rank) : loader_(std::move(loader)), rank_(rank) {
  take_course();
}

void Pass::take_course() {
  close();
  needs_course_ = false;
  Course course = loader_->open_course();
  upcoming_ = course.feed->peek();
  feed_ = std::move(course.feed);
  may_be_uneven_ = course.may_be_uneven;
}

bool Pass::has_rows(const std::vector<Share>& shares) const {
  return !shares.empty() && shares[rank_].rows > 0;
}

Erased Pass::next() {
  if (finished_) return nullptr;
  if (!is_open()) {
    fail(
        "this pass over a DataLoader was ended by an error or by a newer pass over the same "
        "loader. A nested loop needs a loader of its own.");
  }
  if (needs_course_) take_course();
  if (at_last_batch()) {
    finished_ = true;
    close();
    loader_->complete_epoch();
    return nullptr;
  }
  try {
    Erased batch = feed_->take();
    current_ = std::exchange(upcoming_, feed_->peek());
    loader_->hand_out(batch);
    return batch;
  } catch (...) {
    close();
    throw;
  }
}

BatchInHand Pass::batch_in_hand() const {
  const bool has_one_position = !current_.empty() && !may_be_uneven_ && !loader_->is_pre_sharded();
  return {.loader = loader_->number(),
          .serial = loader_->batches_handed_out(),
          .epoch = loader_->epoch(),
          .first_sample = has_one_position ? current_.front().first : -1,
          .is_last = at_last_batch()};
}

void Pass::require_even(std::string_view operation) const {
  if (!may_be_uneven_) return;
  fail(
      "{} needs every rank, but with even_batches=false this DataLoader can give ranks different "
      "numbers of batches. Set even_batches or drop_last, or train inside join_uneven_inputs().",
      operation);
}

void ActivePasses::add(const std::shared_ptr<Pass>& pass) {
  std::erase_if(passes_, [](const auto& known) { return known.expired(); });
  passes_.push_back(pass);
}

std::shared_ptr<const Pass> ActivePasses::innermost() const {
  for (size_t index = passes_.size(); index-- > 0;) {
    if (auto pass = passes_[index].lock(); pass && pass->is_open()) return pass;
  }
  return nullptr;
}

}  // namespace accel::detail
