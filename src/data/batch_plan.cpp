#include "data/batch_plan.hpp"

#include <algorithm>

#include "base/integers.hpp"

namespace accel::detail {

std::vector<int64_t> BatchPlan::deal(int64_t samples) const {
  if (samples == 0 || (tail == Tail::Drop && samples < round_size())) return {};
  std::vector<int64_t> rows(ranks);
  const bool pairs = avoids_single_rows && batch_size > 1;
  const int64_t takers = std::clamp<int64_t>(pairs ? samples / 2 : samples, 1, ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    if (tail != Tail::Spread) {
      rows[rank] = std::clamp<int64_t>(samples - (rank * batch_size), 0, batch_size);
    } else if (rank < takers) {
      rows[rank] = even_part(samples, takers, rank).size();
    }
  }
  return rows;
}

int64_t BatchPlan::batches_of(int64_t rank, int64_t samples) const {
  const auto last = deal(samples % round_size());
  const bool has_last = !last.empty() && (tail != Tail::Keep || last[rank] > 0);
  return (samples / round_size()) + (has_last ? 1 : 0);
}

ReadingPlan plan_readers(std::vector<int> data_rank_of, int rank, int64_t parts, bool sends) {
  const auto ranks = static_cast<int>(data_rank_of.size());
  const int data_ranks = std::ranges::max(data_rank_of) + 1;
  // Parts and data ranks are both dealt out in turn to groups, each of which has one or more.
  const auto groups = static_cast<int>(std::min<int64_t>(parts, data_ranks));
  std::vector<int> first_of(data_ranks);
  for (int other = ranks; other-- > 0;) first_of[data_rank_of[other]] = other;

  ReadingPlan readers{.data_rank_of = std::move(data_rank_of),
                      .reader_of = std::vector<int>(ranks),
                      .data_ranks = data_ranks,
                      .is_local = ranks == 1 || (groups == 1 && !sends)};
  for (int other = 0; other < ranks; ++other)
    readers.reader_of[other] = sends ? first_of[readers.data_rank_of[other] % groups] : other;
  if (readers.reader_of[rank] != rank) return readers;
  const int group = readers.data_rank_of[rank] % groups;
  for (int64_t part = group; part < parts; part += groups) readers.parts.push_back(part);
  for (int served = group; served < data_ranks; served += groups) readers.served.push_back(served);
  return readers;
}

}  // namespace accel::detail
