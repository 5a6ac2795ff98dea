#include "data/rounds.hpp"

#include <deque>
#include <memory>

#include "base/report.hpp"
#include "torch_internals/generators.hpp"

namespace accel::detail {
namespace {

std::optional<std::vector<Share>> shares_of(const RoundRequest& request, int64_t round) {
  if (round >= request.plan.rounds() && !request.endless) return std::nullopt;
  std::vector<Share> shares(request.plan.ranks);
  for (int64_t rank = 0; rank < request.plan.ranks; ++rank) {
    shares[rank] = request.plan.share(round, rank);
  }
  return shares;
}

class StreamCutter {
 public:
  explicit StreamCutter(RoundRequest request)
      : request_(std::move(request)),
        round_size_(request_.plan.ranks * request_.plan.batch_size),
        limit_(request_.source->size()) {
    request_.source->restart();
  }

  std::optional<Round> operator()() {
    // The plan is cut as if the stream ended with this round, which it then does or does not.
    const int64_t begin = request_.plan.start + (round_ * round_size_);
    read_until(begin, begin + round_size_);
    request_.plan.samples = read_;
    auto shares = shares_of(request_, round_++);
    if (!shares) return std::nullopt;

    std::vector<std::vector<Erased>> samples;
    for (int64_t rank = request_.builds.begin; rank < request_.builds.end; ++rank) {
      const Share& share = (*shares)[rank];
      auto& own = samples.emplace_back();
      for (int64_t place = share.first; place < share.first + share.rows; ++place) {
        own.push_back(place < read_ ? buffer_[place - (read_ - std::ssize(buffer_))]
                                    : head_[(place - read_) % head_.size()]);
      }
    }
    const auto build = [source = request_.source, samples = std::move(samples)] {
      std::vector<Erased> batches;
      batches.reserve(samples.size());
      for (const auto& own : samples)
        batches.push_back(own.empty() ? nullptr : source->collate(own));
      return batches;
    };
    return Round{.shares = std::move(*shares), .build = build};
  }

 private:
  // Afterwards the buffer holds the places from `begin` on, up to `end` at least or the stream's
  // end.
  void read_until(int64_t begin, int64_t end) {
    while (true) {
      while (!buffer_.empty() && read_ - std::ssize(buffer_) < begin) buffer_.pop_front();
      if (ended_ || read_ >= end) return;
      // ChunkDataset insists on the batch size that it was built with.
      auto count = static_cast<size_t>(request_.plan.batch_size);
      if (limit_) count = std::min<size_t>(count, *limit_ - std::min<size_t>(*limit_, read_));
      const auto samples = count > 0 ? request_.source->read(count) : std::vector<Erased>();
      ended_ = samples.empty();
      for (const Erased& sample : samples) {
        if (std::ssize(head_) < round_size_) head_.push_back(sample);
        buffer_.push_back(sample);
        ++read_;
      }
    }
  }

  RoundRequest request_;
  int64_t round_size_;
  std::optional<size_t> limit_;
  int64_t round_ = 0;
  int64_t read_ = 0;
  bool ended_ = false;
  std::vector<Erased> head_;  // The first round, from which padding is taken.
  std::deque<Erased> buffer_;
};

}  // namespace

uint64_t mix_seed(uint64_t seed, uint64_t number) {
  // The output function of SplitMix64.
  uint64_t value = seed + ((number + 1) * 0x9e3779b97f4a7c15);
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

Rounds indexed_rounds(RoundRequest request, std::vector<size_t> order, uint64_t sample_seed) {
  const auto fetch = [source = request.source, samples = request.plan.samples, sample_seed,
                      order = std::make_shared<const std::vector<size_t>>(std::move(order))](
                         const Share& share) -> Erased {
    if (share.rows == 0) return nullptr;
    std::vector<size_t> indices(share.rows);
    for (int64_t row = 0; row < share.rows; ++row) {
      const auto place = static_cast<size_t>((share.first + row) % samples);
      indices[row] = order->empty() ? place : (*order)[place];
    }
    return source->fetch(indices, [&](size_t row) {
      return make_generator(mix_seed(sample_seed, share.first + row));
    });
  };
  return
      [request = std::move(request), fetch, round = int64_t{0}]() mutable -> std::optional<Round> {
        auto shares = shares_of(request, round++);
        if (!shares) return std::nullopt;
        const auto build = [fetch, own = std::vector(shares->begin() + request.builds.begin,
                                                     shares->begin() + request.builds.end)] {
          std::vector<Erased> batches;
          batches.reserve(own.size());
          for (const Share& share : own) batches.push_back(fetch(share));
          return batches;
        };
        return Round{.shares = std::move(*shares), .build = build};
      };
}

Rounds stream_rounds(RoundRequest request) { return StreamCutter(std::move(request)); }

}  // namespace accel::detail
