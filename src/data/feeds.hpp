// The three ways in which a rank comes by its batches.
#pragma once

#include <memory>
#include <vector>

#include "comm/communicator.hpp"
#include "data/prefetcher.hpp"

namespace accel::detail {

class Feed {
 public:
  virtual ~Feed() = default;

  /// Every rank's share of the next round; empty at the end of the pass.
  virtual std::vector<Share> peek() = 0;
  /// This rank's batch of the round that `peek` has just described.
  virtual Erased take() = 0;
};

/// Every rank cuts the same rounds and builds its own batch. No communication.
std::unique_ptr<Feed> make_local_feed(std::unique_ptr<Prefetcher> rounds, int ranks);

/// Rank 0, which alone has `rounds`, builds all batches and sends them. What it throws, the other
/// ranks throw too.
std::unique_ptr<Feed> make_dispatching_feed(std::unique_ptr<Prefetcher> rounds,
                                            std::shared_ptr<Communicator> ranks,
                                            const Source& source);

/// Every rank has endless `rounds` over its own data, and they agree on when the pass ends: with
/// `Tail::Pad` when no rank has real rows left, with `Tail::Drop` when any has none.
std::unique_ptr<Feed> make_pre_sharded_feed(std::unique_ptr<Prefetcher> rounds,
                                            std::shared_ptr<Communicator> ranks, Tail tail);

}  // namespace accel::detail
