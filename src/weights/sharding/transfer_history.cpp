#include "weights/sharding/transfer_history.hpp"

#include <utility>

#include "base/integers.hpp"

namespace accel::detail {
namespace {

// These bound the memory of a program that generates for hours, or whose path is new in each step.
constexpr size_t longest_segment = size_t{1} << 14;
constexpr size_t most_segments = 4096;

}  // namespace

int64_t fingerprint_of(const std::vector<Transfer>& transfers) {
  uint64_t hash = 0;
  for (const Transfer& transfer : transfers) {
    hash = mix_seed(mix_seed(hash, transfer.unit), transfer.weights.size());
    for (const int64_t weight : transfer.weights) hash = mix_seed(hash, weight);
  }
  return static_cast<int64_t>(hash | 1U);
}

void TransferHistory::begin(StepPart part, const Transfer& first) {
  end();
  const auto beginning =
      static_cast<int64_t>(mix_seed(fingerprint_of({first}), static_cast<uint64_t>(part)));
  current_ = {.part = part, .key = {std::exchange(last_beginning_, beginning), beginning}};
}

void TransferHistory::end() {
  if (!current_) return;
  if (known_.size() > most_segments) known_.clear();
  Segment& last = known_[current_->key];
  current_->has_repeated =
      last.transfers == current_->transfers && current_->transfers.size() < longest_segment;
  last = std::move(*current_);
  current_.reset();
}

void TransferHistory::note(const Transfer& transfer) {
  if (current_ && current_->transfers.size() < longest_segment)
    current_->transfers.push_back(transfer);
}

std::vector<Transfer> TransferHistory::predict() const {
  const auto found = current_ ? known_.find(current_->key) : known_.end();
  return found != known_.end() && found->second.has_repeated ? found->second.transfers
                                                             : std::vector<Transfer>();
}

}  // namespace accel::detail
