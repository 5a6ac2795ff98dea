#include "data/tally.hpp"

#include <algorithm>
#include <utility>

namespace accel::detail {

void Tally::add(const std::vector<int64_t>& rows, int64_t own_rows, int64_t own_padding) {
  if (rows.size() == 1 || is_too_long_) return;
  if (!runs_.empty() && runs_.back().rows == rows && runs_.back().own_padding == own_padding) {
    ++runs_.back().rounds;
    return;
  }
  runs_.push_back({.rows = rows, .own_rows = own_rows, .own_padding = own_padding});
  // An endless pass with batches of many sizes must not fill the memory.
  constexpr size_t most_numbers = size_t{1} << 22;
  is_too_long_ = runs_.size() * rows.size() > most_numbers;
  if (is_too_long_) runs_ = {};
}

bool Tally::has_padding() const {
  return std::ranges::any_of(runs_, [](const Run& run) { return run.own_padding > 0; });
}

int64_t Tally::own_rows() const {
  int64_t total = 0;
  for (const Run& run : runs_) total += (run.own_rows + run.own_padding) * run.rounds;
  return total;
}

std::vector<int64_t> Tally::own_real_rows() const {
  std::vector<int64_t> real;
  int64_t next = 0;
  for (const Run& run : runs_) {
    for (int64_t row = 0; row < run.own_rows * run.rounds; ++row) real.push_back(next++);
    next += run.own_padding * run.rounds;
  }
  return real;
}

std::vector<int64_t> Tally::data_order(std::span<const int64_t> counts) const {
  std::vector<int64_t> next(counts.size());
  int64_t total = 0;
  for (size_t rank = 0; rank < counts.size(); ++rank) {
    int64_t samples = 0;
    for (const Run& run : runs_) samples += run.rows.at(rank) * run.rounds;
    if (samples != counts[rank]) return {};
    next[rank] = std::exchange(total, total + samples);
  }
  std::vector<int64_t> order;
  order.reserve(total);
  for (const Run& run : runs_) {
    for (int64_t round = 0; round < run.rounds; ++round) {
      for (size_t rank = 0; rank < counts.size(); ++rank) {
        for (int64_t row = 0; row < run.rows[rank]; ++row) order.push_back(next[rank]++);
      }
    }
  }
  return order;
}

}  // namespace accel::detail
