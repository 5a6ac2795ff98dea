#include "data/feeds.hpp"

#include <algorithm>

#include "base/report.hpp"

namespace accel::detail {
namespace {

class LocalFeed final : public Feed {
 public:
  LocalFeed(std::unique_ptr<Prefetcher> rounds, int ranks)
      : rounds_(std::move(rounds)), ranks_(ranks) {}

  std::vector<Share> peek() override { return rounds_->peek(ranks_); }
  Erased take() override { return rounds_->take().front(); }

 private:
  std::unique_ptr<Prefetcher> rounds_;
  int ranks_;
};

// Rank 0 sends each rank that still has rows one message per round. There is no collective, so a
// rank whose share of the last round is empty can leave a round early.
class DispatchingFeed final : public Feed {
 public:
  DispatchingFeed(std::unique_ptr<Prefetcher> rounds, std::shared_ptr<Communicator> ranks,
                  const Source& source)
      : rounds_(std::move(rounds)), ranks_(std::move(ranks)), source_(source) {
    if (rounds_) next_ = rounds_->peek(ranks_->size());
    next_ = decode<std::vector<Share>>(ranks_->broadcast_bytes(encode(next_), 0));
  }

  std::vector<Share> peek() override { return next_; }

  Erased take() override {
    if (std::ranges::none_of(next_, [](const Share& share) { return share.rows == 0; })) {
      ranks_->require_same("a dispatching DataLoader's next batch");
    }
    return rounds_ ? deal() : receive();
  }

 private:
  // The batch or else rank 0's error, and the shares of the following round.
  using Message = std::tuple<std::optional<std::string>, std::string, std::vector<Share>>;

  Erased deal() {
    const auto shares = std::exchange(next_, {});
    std::vector<Erased> batches;
    std::vector<std::optional<std::string>> payloads(shares.size());
    std::exception_ptr error;
    std::string reason = "an unknown exception";
    try {
      batches = rounds_->take();
      for (size_t rank = 1; rank < shares.size(); ++rank) {
        if (batches[rank]) payloads[rank] = source_.encode(batches[rank]);
      }
      next_ = rounds_->peek(ranks_->size());
    } catch (const std::exception& exception) {
      error = std::current_exception();
      reason = exception.what();
    } catch (...) {
      error = std::current_exception();
    }
    for (int rank = 1; rank < ranks_->size(); ++rank) {
      if (shares[rank].rows == 0) continue;
      if (error) payloads[rank].reset();
      ranks_->send_bytes(encode(Message(std::move(payloads[rank]), error ? reason : "", next_)),
                         rank);
    }
    if (error) std::rethrow_exception(error);
    return batches.front();
  }

  Erased receive() {
    auto [payload, reason, next] = decode<Message>(ranks_->receive_bytes(0));
    next_ = std::move(next);
    if (!payload) fail("rank 0 could not load a batch: {}", reason);
    return source_.decode(*payload);
  }

  std::unique_ptr<Prefetcher> rounds_;
  std::shared_ptr<Communicator> ranks_;
  const Source& source_;
  std::vector<Share> next_;
};

class PreShardedFeed final : public Feed {
 public:
  PreShardedFeed(std::unique_ptr<Prefetcher> rounds, std::shared_ptr<Communicator> ranks, Tail tail)
      : rounds_(std::move(rounds)), ranks_(std::move(ranks)), tail_(tail) {}

  std::vector<Share> peek() override {
    const auto own = rounds_->peek(1);
    if (tail_ == Tail::Keep) {  // Each rank goes on alone.
      std::vector<Share> shares(ranks_->size());
      if (!own.empty()) shares[ranks_->rank()] = own.front();
      return shares;
    }
    ranks_->require_same("a pre-sharded DataLoader's next batch");
    std::vector<Share> shares;
    for (const auto& bytes : ranks_->all_gather_bytes(encode(own.empty() ? Share{} : own[0]))) {
      shares.push_back(decode<Share>(bytes));
    }
    const auto is_real = [](const Share& share) { return share.real > 0; };
    if (tail_ == Tail::Drop)
      return std::ranges::all_of(shares, is_real) ? shares : decltype(shares)();
    if (std::ranges::none_of(shares, is_real)) return {};
    if (const auto empty = std::ranges::find(shares, 0, &Share::rows); empty != shares.end()) {
      fail(
          "rank {} of a pre-sharded DataLoader has no samples to pad its batches with. Give it "
          "some, or set even_batches to false.",
          empty - shares.begin());
    }
    return shares;
  }

  Erased take() override { return rounds_->take().front(); }

 private:
  std::unique_ptr<Prefetcher> rounds_;
  std::shared_ptr<Communicator> ranks_;
  Tail tail_;
};

}  // namespace

std::unique_ptr<Feed> make_local_feed(std::unique_ptr<Prefetcher> rounds, int ranks) {
  return std::make_unique<LocalFeed>(std::move(rounds), ranks);
}

std::unique_ptr<Feed> make_dispatching_feed(std::unique_ptr<Prefetcher> rounds,
                                            std::shared_ptr<Communicator> ranks,
                                            const Source& source) {
  return std::make_unique<DispatchingFeed>(std::move(rounds), std::move(ranks), source);
}

std::unique_ptr<Feed> make_pre_sharded_feed(std::unique_ptr<Prefetcher> rounds,
                                            std::shared_ptr<Communicator> ranks, Tail tail) {
  return std::make_unique<PreShardedFeed>(std::move(rounds), std::move(ranks), tail);
}

}  // namespace accel::detail
