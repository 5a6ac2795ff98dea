#include "data/feed.hpp"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <numeric>

#include "base/report.hpp"

namespace accel::detail {
namespace {

// In place of a data rank's rows: its reader has no sample to make an empty batch or padding from.
constexpr int64_t no_sample = -1;

bool fills_with_padding(Tail tail) { return tail == Tail::Pad || tail == Tail::Drop; }

struct BatchMessage {
  std::optional<std::string> batch{};
  int64_t padding_rows = 0;
  std::string error{};
};

// An error is kept for later, since the other ranks still wait for this one's messages.
void try_to_deliver(Delivery& delivery, c10::function_ref<void()> work) try {
  if (!delivery.error) work();
} catch (...) {
  delivery.error = std::current_exception();
}

}  // namespace

Feed::Feed(Setup setup)
    : setup_(std::move(setup)),
      last_round_(std::move(setup_.spare)),
      taken_(setup_.start),
      reached_(setup_.start) {
  for (int rank = 0; rank < ranks().size(); ++rank) {
    if (rank != ranks().rank() && setup_.readers.reader_of[rank] == ranks().rank())
      receivers_.push_back(rank);
  }
  if (setup_.cutter) {
    prefetcher_.emplace(
        *setup_.cutter, [this](const Round& round) { return build(round, /*has_samples=*/true); },
        setup_.prefetching);
  }
  if (!setup_.readers.is_local) ranks().require_same("the start of a pass over a DataLoader");
  look_ahead();
}

void Feed::pause() {
  if (prefetcher_) prefetcher_->pause();
}

void Feed::look_ahead() {
  const ReadingPlan& readers = setup_.readers;
  const auto own = prefetcher_ ? prefetcher_->peek() : std::vector<int64_t>();
  has_own_round_ = !own.empty();
  if (readers.is_local) {
    upcoming_ = own;
    return;
  }
  upcoming_.assign(readers.data_ranks, no_sample);
  // Padding is borrowed from this round. Older samples could reach a layer that this round's do
  // not, and a gradient of zeros lets momentum and weight decay move it.
  const bool borrows = fills_with_padding(setup_.plan.tail) && setup_.source->encode != nullptr;
  const bool has_batches = has_own_round_ || (last_round_ && !borrows);
  for (size_t slot = 0; slot < readers.served.size() && has_batches; ++slot)
    upcoming_[readers.served[slot]] = has_own_round_ ? own[slot] : 0;
  ranks().all_reduce(at::from_blob(upcoming_.data(), {readers.data_ranks}, at::kLong),
                     ReduceOp::Max);
  const auto [least, most] = std::ranges::minmax(upcoming_);
  // To end with the first reader that runs out of shared parts could drop the others' whole parts.
  const bool ends_with_first = setup_.plan.tail == Tail::Drop && !setup_.shares_parts;
  if ((ends_with_first ? least : most) <= 0) upcoming_.clear();
}

bool Feed::has_own_batch() const {
  return has_round() && (setup_.plan.tail != Tail::Keep || upcoming_[data_rank()] > 0);
}

size_t Feed::slot_of(int rank) const {
  const auto& served = setup_.readers.served;
  return std::ranges::lower_bound(served, setup_.readers.data_rank_of[rank]) - served.begin();
}

bool Feed::gets_batch_from_reader(int rank) const {
  return upcoming_[setup_.readers.data_rank_of[rank]] >= (setup_.plan.tail == Tail::Keep ? 1 : 0);
}

// Padding has two rows at least, since BatchNorm refuses one.
BuiltBatch Feed::make_filler(const Round& round) const {
  const bool pads = fills_with_padding(setup_.plan.tail);
  std::vector<int64_t> rows(pads ? setup_.plan.batch_size : 2);
  const int64_t samples = std::accumulate(round.rows.begin(), round.rows.end(), int64_t{0});
  for (int64_t row = 0; pads && row < std::ssize(rows); ++row) rows[row] = row % samples;
  BuiltBatch padding{.batch = round.make(rows), .padding_rows = std::ssize(rows)};
  if (pads) return padding;
  const Erased emptied = round.make(std::span(rows).first(1));
  return setup_.source->make_empty(emptied, padding.batch) ? BuiltBatch{.batch = emptied} : padding;
}

std::vector<BuiltBatch> Feed::build(const Round& round, bool has_samples) const {
  std::vector<BuiltBatch> batches(setup_.readers.served.size());
  const size_t own = slot_of(ranks().rank());
  int64_t first = 0;
  for (size_t slot = 0; slot < batches.size(); ++slot) {
    const int64_t count = has_samples ? round.rows[slot] : 0;
    first += count;
    if (slot != own && receivers_.empty()) continue;
    std::vector<int64_t> rows(count);
    std::iota(rows.begin(), rows.end(), first - count);  // NOLINT(*-use-ranges): not before C++23.
    if (count == 1 && setup_.doubles_single_rows) rows.push_back(first - 1);
    if (count > 0) {
      batches[slot] = {.batch = round.make(rows), .padding_rows = std::ssize(rows) - count};
    } else if (setup_.plan.tail != Tail::Keep) {
      batches[slot] = make_filler(round);
    }
  }
  const auto shares_own = [&](int rank) { return slot_of(rank) == own; };
  if (setup_.upload && setup_.prefetching.workers > 0 && batches[own].batch &&
      std::ranges::none_of(receivers_, shares_own)) {
    setup_.upload->start(setup_.source->leaves(batches[own].batch));
  }
  return batches;
}

std::vector<BuiltBatch> Feed::take_own_round(Delivery& delivery) {
  std::vector<BuiltBatch> batches;
  if (prefetcher_ && has_own_round_) {
    Prefetcher::Slot slot = prefetcher_->take();
    if (!slot.error) taken_ = slot.round.reached;
    last_round_ = std::move(slot.round);
    delivery.error = slot.error;
    batches = std::move(slot.batches);
  } else if (last_round_) {
    const Round& round = *last_round_;
    try_to_deliver(delivery, [&] { batches = build(round, /*has_samples=*/false); });
  }
  batches.resize(setup_.readers.served.size());
  return batches;
}

void Feed::send(const BuiltBatch& built, int rank, Delivery& delivery) const {
  BatchMessage message{.padding_rows = built.padding_rows};
  try_to_deliver(delivery, [&] { message.batch = setup_.source->encode(built.batch); });
  if (delivery.error) message.error = reason_of(delivery.error);
  ranks().send_bytes(encode(message), rank);
}

void Feed::receive(int rank, Delivery& delivery) const {
  const auto message = decode<BatchMessage>(ranks().receive_bytes(rank));
  if (message.batch) {
    delivery.own = {.batch = setup_.source->decode(*message.batch),
                    .padding_rows = message.padding_rows};
  } else {
    delivery.error = std::make_exception_ptr(
        Error(labelled(fmt::format("rank {} could not load a batch: {}",
                                   ranks().membership().job_ranks[rank], message.error))));
  }
}

void Feed::send_fillers(Delivery& delivery) const {
  const ReadingPlan& readers = setup_.readers;
  const auto borrower = std::ranges::find(upcoming_, no_sample);
  if (borrower == upcoming_.end()) return;
  if (setup_.source->encode == nullptr) {
    fail(
        "data rank {} of a pre-sharded DataLoader has no sample to make an empty batch from, and "
        "this type of batch cannot be sent to it. Collate into tensors, numbers and strings.",
        borrower - upcoming_.begin());
  }
  const auto has_rows = [&](int data_rank) { return upcoming_[data_rank] > 0; };
  const int lender = readers.reader_of[std::ranges::find_if(readers.data_rank_of, has_rows) -
                                       readers.data_rank_of.begin()];
  if (upcoming_[data_rank()] == no_sample) return receive(lender, delivery);
  if (lender != ranks().rank() || !last_round_) return;
  BuiltBatch filler;
  const Round& round = *last_round_;
  try_to_deliver(delivery, [&] { filler = make_filler(round); });
  for (int rank = 0; rank < ranks().size(); ++rank) {
    if (upcoming_[readers.data_rank_of[rank]] == no_sample) send(filler, rank, delivery);
  }
}

Delivery Feed::take() {
  if (!setup_.readers.is_local) ranks().require_same("the sending of a DataLoader's batches");
  Delivery delivery{.rows = upcoming_};
  for (int64_t& rows : delivery.rows) rows = std::max<int64_t>(rows, 0);
  const int own = ranks().rank();
  if (prefetcher_) {
    const auto batches = take_own_round(delivery);
    for (const int rank : receivers_) {
      if (gets_batch_from_reader(rank)) send(batches[slot_of(rank)], rank, delivery);
    }
    delivery.own = batches[slot_of(own)];
  } else if (gets_batch_from_reader(own)) {
    receive(setup_.readers.reader_of[own], delivery);
  }
  send_fillers(delivery);
  look_ahead();
  return delivery;
}

std::vector<Cursor> Feed::cursors() const {
  auto cursors = reached_;
  if (setup_.cutter) setup_.cutter->complete(cursors);
  return cursors;
}

}  // namespace accel::detail
