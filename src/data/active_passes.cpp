#include "data/active_passes.hpp"

#include <algorithm>

namespace accel::detail {
namespace {

template <typename T>
std::vector<std::shared_ptr<T>> still_alive(const std::vector<std::weak_ptr<T>>& known) {
  std::vector<std::shared_ptr<T>> alive;
  for (const auto& entry : known) {
    if (auto locked = entry.lock()) alive.push_back(std::move(locked));
  }
  return alive;
}

bool have_same_proportions(const HeldBatch& one, const HeldBatch& other) {
  if (!one.facts.is_uneven && !other.facts.is_uneven) return true;
  return std::ranges::equal(one.rows, other.rows, [&](int64_t left, int64_t right) {
    return left * other.rows[0] == right * one.rows[0];
  });
}

}  // namespace

int64_t ActivePasses::add_loader(std::weak_ptr<Loader> loader) {
  std::erase_if(loaders_, [](const auto& known) { return known.expired(); });
  loaders_.push_back(std::move(loader));
  return ++loader_count_;
}

std::vector<std::shared_ptr<Loader>> ActivePasses::loaders() const { return still_alive(loaders_); }

void ActivePasses::add(const std::shared_ptr<Pass>& pass) {
  std::erase_if(passes_, [](const auto& known) { return known.expired(); });
  passes_.push_back(pass);
}

std::vector<std::shared_ptr<Pass>> ActivePasses::holding() const {
  auto passes = still_alive(passes_);
  std::erase_if(passes, [](const auto& pass) { return pass->held() == nullptr; });
  return passes;
}

std::shared_ptr<Pass> ActivePasses::training_pass() const {
  std::shared_ptr<Pass> chosen;
  const auto rank_of = [](const auto& pass) {
    return std::pair(pass->held()->facts.serial, -pass->held()->facts.loader);
  };
  for (const auto& pass : holding()) {
    if (!chosen || pass->is_loop() || (!chosen->is_loop() && rank_of(pass) > rank_of(chosen)))
      chosen = pass;
  }
  return chosen;
}

BatchInHand ActivePasses::batch_in_hand() const {
  const auto pass = training_pass();
  return pass ? pass->held()->facts : BatchInHand();
}

BatchInHand ActivePasses::begin_micro_batch() {
  const auto pass = training_pass();
  const auto all = still_alive(passes_);
  if (pass && !pass->is_loop() && pass->held()->was_trained_on) pass->take_batch();
  if (!pass && all.size() == 1) all[0]->take_batch();
  return batch_in_hand();
}

BatchInHand ActivePasses::train_on_batch() {
  ++backward_calls_;
  const auto pass = training_pass();
  if (!pass) return {};
  for (const auto& other : holding()) {
    HeldBatch& held = *other->held();
    const bool is_new = !std::exchange(held.was_trained_on, true);
    if (!is_new || other->is_loop() || have_same_proportions(held, *pass->held())) continue;
    about_two_loaders_(
        "backward() weighs each rank by its rows in the batch of the loop's loader, but a second "
        "loader's batch is divided among the ranks in other proportions. A mean over that one is "
        "not quite what one process computes. Set drop_last on both loaders.");
  }
  return pass->held()->facts;
}

const HeldBatch* ActivePasses::newest_batch() const {
  const HeldBatch* newest = nullptr;
  for (const auto& pass : holding()) {
    const HeldBatch* held = pass->held();
    if (held->taken_at > (newest != nullptr ? newest->taken_at : last_end_at_)) newest = held;
  }
  return newest;
}

bool ActivePasses::has_uneven_batch() const {
  return std::ranges::any_of(holding(),
                             [](const auto& pass) { return pass->held()->facts.is_uneven; });
}

std::vector<const Tally*> ActivePasses::tallies() const {
  std::vector<const Tally*> all;
  all.reserve(tallies_.size());
  for (const Tally& tally : tallies_) all.push_back(&tally);
  const auto place = newest_batch() != nullptr ? 0 : std::ssize(all);
  for (const auto& pass : holding()) all.insert(all.begin() + place, &pass->tally());
  return all;
}

void ActivePasses::require_all_ranks(std::string_view operation) const {
  const auto pass = training_pass();
  if (!pass || !pass->held()->may_lack_ranks) return;
  fail(
      "{} needs every rank, but with even_batches=false this DataLoader can give ranks different "
      "numbers of batches. Leave even_batches unset, or train inside join_uneven_inputs().",
      operation);
}

void ActivePasses::keep_places() const {
  for (const auto& pass : still_alive(passes_)) pass->keep_place();
}

void ActivePasses::note_step_of(const Pass& loop) const {
  bool is_newer = false;
  for (const auto& known : passes_) {
    const auto pass = known.lock();
    if (pass && is_newer) pass->treat_as_drawn_by_hand();
    is_newer = is_newer || pass.get() == &loop;
  }
}

void ActivePasses::note_end(Tally tally) {
  if (tally.is_empty()) return;
  constexpr size_t most_tallies = 8;
  last_end_at_ = clock_;
  tallies_.push_front(std::move(tally));
  if (tallies_.size() > most_tallies) tallies_.pop_back();
}

}  // namespace accel::detail
