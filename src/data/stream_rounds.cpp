// Rounds from a stream, which can only be read in order.
#include <deque>

#include "base/report.hpp"
#include "data/rounds.hpp"
#include "torch_internals/generators.hpp"
#include "torch_internals/random_operators.hpp"

namespace accel::detail {
namespace {

// Has this thread draw from a generator with that seed, which is made only if it is needed.
ThreadGenerator draw_from(std::optional<uint64_t> seed) {
  if (!seed) return ThreadGenerator(nullptr);
  return ThreadGenerator([seed = *seed, generator = at::Generator()]() mutable {
    if (!generator.defined()) generator = make_generator(seed);
    return generator;
  });
}

std::optional<uint64_t> mixed_if_set(std::optional<uint64_t> seed, uint64_t number) {
  return seed ? std::optional(mix_seed(*seed, number)) : std::nullopt;
}

class StreamCutter final : public Cutter {
 public:
  explicit StreamCutter(CutterRequest request)
      : request_(std::move(request)),
        source_(*request_.source),
        cursors_(request_.start.cursors),
        limit_(source_.size()) {}

  std::optional<Round> next() override {
    try {
      while (Cursor* cursor = choose_part()) {
        if (auto round = cut(*cursor)) return round;
      }
      return std::nullopt;
    } catch (...) {
      cursors_.clear();
      return failed_round(request_.plan, std::current_exception());
    }
  }

 private:
  // Parts that can be put aside take turns, so that an endless one starves no other.
  Cursor* choose_part() {
    constexpr int64_t rounds_per_turn = 256;
    const auto turns = [&](const Cursor& cursor) {
      return cursor.state.isNone() ? 0
                                   : cursor.place / request_.plan.round_size() / rounds_per_turn;
    };
    Cursor* chosen = nullptr;
    for (Cursor& cursor : cursors_) {
      if (!cursor.is_done && (chosen == nullptr || turns(cursor) < turns(*chosen)))
        chosen = &cursor;
    }
    return chosen;
  }

  void open(const Cursor& cursor) {
    const LoaderPosition& start = request_.start;
    try {
      if (source_.state && cursors_.size() > 1) restore_state(*source_.state, cursor.first_state);
      const auto seeded =
          draw_from(start.draw_seed ? std::optional(start.reset_seed()) : std::nullopt);
      if (source_.restart) {
        source_.restart({.epoch = start.sweep,
                         .seed = start.reset_seed(),
                         .rank = cursor.part,
                         .ranks = start.parts});
      }
      if (source_.state) restore_state(*source_.state, cursor.state);
    } catch (...) {
      fail_to_read("cannot start the stream");
    }
    buffer_.clear();
    read_ = source_.state && !cursor.state.isNone() ? cursor.state_place : 0;
    has_ended_ = false;
    open_part_ = cursor.part;
  }

  // Afterwards the buffer starts at the cursor, and holds a round or all that is left.
  void fill(const Cursor& cursor) {
    const auto seed = request_.start.sample_seed(cursor.part);
    while (!has_ended_ && read_ < cursor.place + request_.plan.round_size()) {
      // ChunkDataset insists on the batch size that it was built with.
      auto count = static_cast<size_t>(request_.plan.batch_size);
      if (limit_) count = std::min<size_t>(count, *limit_ - std::min<size_t>(*limit_, read_));
      std::vector<Erased> samples;
      try {
        const auto seeded = draw_from(mixed_if_set(seed, read_));
        if (count > 0) samples = source_.read(count);
      } catch (...) {
        fail_to_read(fmt::format("cannot read sample {} of the stream", read_));
      }
      has_ended_ = samples.empty();
      for (Erased& sample : samples) {
        if (read_++ >= cursor.place) buffer_.push_back(std::move(sample));
      }
    }
  }

  std::optional<Round> cut(Cursor& cursor) {
    if (open_part_ != cursor.part) open(cursor);
    fill(cursor);
    const int64_t count = std::min<int64_t>(std::ssize(buffer_), request_.plan.round_size());
    std::vector<Erased> samples(buffer_.begin(), buffer_.begin() + count);
    buffer_.erase(buffer_.begin(), buffer_.begin() + count);
    const int64_t first = std::exchange(cursor.place, cursor.place + count);
    cursor.is_done = has_ended_ && buffer_.empty();
    if (source_.state && buffer_.empty()) {
      cursor.state = copy_state_of(*source_.state);
      cursor.state_place = cursor.place;
    }
    auto rows = request_.plan.deal(count);
    if (rows.empty()) return std::nullopt;

    const auto make =
        [source = &source_, samples = std::move(samples), first,
         seed = request_.start.sample_seed(cursor.part)](std::span<const int64_t> chosen) {
          std::vector<Erased> own;
          own.reserve(chosen.size());
          for (const int64_t row : chosen) own.push_back(samples[row]);
          try {
            const auto seeded =
                draw_from(mixed_if_set(seed, ~static_cast<uint64_t>(first + chosen[0])));
            return source->collate(own);
          } catch (...) {
            fail_to_read(fmt::format("cannot make a batch of the samples {} to {} of the stream",
                                     first + chosen.front(), first + chosen.back()));
          }
        };
    return Round{.rows = std::move(rows), .make = make, .reached = cursors_};
  }

  CutterRequest request_;
  const Source& source_;
  std::vector<Cursor> cursors_;
  std::optional<size_t> limit_;
  // Of the part that the stream object is in.
  int64_t open_part_ = -1;
  int64_t read_ = 0;
  bool has_ended_ = false;
  std::deque<Erased> buffer_;
};

}  // namespace

std::unique_ptr<Cutter> cut_stream(CutterRequest request) {
  return std::make_unique<StreamCutter>(std::move(request));
}

}  // namespace accel::detail
