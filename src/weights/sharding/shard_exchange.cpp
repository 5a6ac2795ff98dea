#include "weights/sharding/shard_exchange.hpp"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <climits>
#include <set>

#include "base/phases.hpp"
#include "comm/shm/host_group.hpp"
#include "torch_internals/interception.hpp"

namespace accel::detail {

ShardExchange::ShardExchange(std::shared_ptr<Communicator> ranks, c10::Device device, bool overlap,
                             Handlers handlers)
    : ranks_(std::move(ranks)), handlers_(std::move(handlers)) {
  if (overlap) background_ = std::make_unique<BackgroundQueue>(ranks_->split(0), device);
}

void ShardExchange::request_units(int64_t now, int64_t next) {
  if (ranks_->size() > 1) {
    ranks_->watch().note(
        "the gathering of sharded weights (a rank sends its shards only while it is inside a call "
        "of accel's, so wait with wait_for_everyone() and not with MPI_Barrier or the like)");
  }
  join_round({.now = static_cast<int32_t>(now), .next = static_cast<int32_t>(next)});
}

void ShardExchange::request_reduction(std::vector<int64_t> weights) {
  std::ranges::sort(weights);
  for (auto weight = weights.begin(); weight != weights.end();) {
    Request request{.first_weight = static_cast<int32_t>(*weight)};
    const int64_t end = *weight + (std::ssize(request.weights) * CHAR_BIT);
    for (; weight != weights.end() && *weight < end; ++weight) {
      const int64_t bit = *weight - request.first_weight;
      request.weights.at(bit / CHAR_BIT) |= 1U << (bit % CHAR_BIT);
    }
    join_round(request);
  }
}

void ShardExchange::wait_after_backward() {
  while (join_round({.state = State::AfterBackward}) == State::Asking) {
  }
  finish_transfers(0);
}

void ShardExchange::wait_at_collective() {
  while (join_round({.state = State::AtCollective}) != State::AtCollective) {
  }
  finish_transfers(0);
}

ShardExchange::State ShardExchange::join_round(Request own) {
  static_assert(sizeof(Request) <= HostGroup::most_exchanged_bytes, "a round takes one barrier");
  const WithoutInterceptors unseen;
  const at::NoGradGuard no_gradients;
  std::vector<Request> requests(ranks_->size());
  constexpr int64_t bytes = sizeof(Request);
  ranks_->all_gather(at::from_blob(requests.data(), {bytes * ranks_->size()}, at::kByte),
                     at::from_blob(&own, {bytes}, at::kByte));

  State busiest = State::AtCollective;
  std::set<int64_t> weights;
  for (const Request& request : requests) {
    busiest = std::max(busiest, request.state);
    if (request.state != State::Asking) continue;
    for (int64_t bit = 0; bit < std::ssize(request.weights) * CHAR_BIT; ++bit) {
      if ((request.weights[bit / CHAR_BIT] >> (bit % CHAR_BIT) & 1) == 0) continue;
      weights.insert(request.first_weight + bit);
    }
  }
  // What a rank is waiting for goes first.
  std::set<int64_t> gathered{none};
  for (const auto unit : {&Request::now, &Request::next}) {
    for (const Request& request : requests) {
      if (gathered.insert(request.*unit).second) handlers_.gather(request.*unit);
    }
  }
  if (!weights.empty()) handlers_.reduce(std::vector(weights.begin(), weights.end()));
  return busiest;
}

std::shared_future<void> ShardExchange::transfer(std::function<void(Communicator&)> work) {
  if (!background_) {
    work(*ranks_);
    return {};
  }
  // Each holds whole weights or gradients, so backward must not run far ahead of a slow link.
  constexpr size_t most_under_way = 3;
  finish_transfers(most_under_way - 1);
  return transfers_.emplace_back(background_->start(std::move(work)));
}

void ShardExchange::finish_transfers(size_t leave) {
  while (transfers_.size() > leave) {
    const InPhase waiting(Phase::Communication);
    const auto oldest = std::move(transfers_.front());
    transfers_.pop_front();
    oldest.get();
  }
}

}  // namespace accel::detail
