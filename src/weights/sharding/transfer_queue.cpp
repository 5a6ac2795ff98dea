#include "weights/sharding/transfer_queue.hpp"

#include "base/phases.hpp"
#include "comm/gpu/packed_parts.hpp"
#include "torch_internals/streams.hpp"

namespace accel::detail {

TransferQueue::TransferQueue(const Job& job, bool overlap)
    : ranks_(job.groups.shard), device_(job.state.device), offloads_(job.shard_device != device_) {
  const auto make_lane = [&]() -> Lane {
    if (!overlap) return {.ranks = ranks_};
    const auto own = ranks_->split(0);
    return {.ranks = own, .background = std::make_shared<BackgroundQueue>(own, device_)};
  };
  gathers_ = make_lane();
  reductions_ = device_.is_cpu() ? gathers_ : make_lane();
}

void TransferQueue::reserve(int64_t gathered_bytes, int64_t reduced_bytes) {
  if (device_.is_cpu()) return;
  reserve_packing(*reductions_.ranks, reduced_bytes, device_);
  reserve_packing(*gathers_.ranks, gathered_bytes, device_);
}

std::shared_future<void> TransferQueue::gather(std::vector<PartedTensor> tensors) {
  return start(
      gathers_,
      [tensors = std::move(tensors), device = device_](Communicator& ranks) {
        gather_parts(ranks, tensors, device);
      },
      [] {});
}

void TransferQueue::reduce(std::vector<PartedTensor> tensors, std::function<void()> then) {
  start(
      reductions_,
      [tensors = std::move(tensors), device = device_](Communicator& ranks) {
        reduce_parts(ranks, tensors, device);
      },
      std::move(then));
}

std::shared_future<void> TransferQueue::start(const Lane& lane,
                                              std::function<void(Communicator&)> work,
                                              std::function<void()> then) {
  if (!lane.background) {
    work(*lane.ranks);
    then();
    return {};
  }
  // Each holds whole weights or gradients, so backward must not run far ahead of a slow link.
  constexpr size_t most_under_way = 3;
  finish_all_but(most_under_way - 1);
  // The work also keeps the communicator's workspace alive.
  auto done = lane.background->start(
      [work = std::move(work), kept = lane.ranks](Communicator& ranks) { work(ranks); });
  running_.push_back({.done = std::move(done), .then = std::move(then)});
  return running_.back().done;
}

void TransferQueue::finish_all() {
  finish_all_but(0);
  if (offloads_) current_stream(device_).synchronize();
}

void TransferQueue::finish_all_but(size_t newest) {
  while (running_.size() > newest) {
    const Running oldest = std::move(running_.front());
    running_.pop_front();
    {
      const InPhase waiting(Phase::Communication);
      oldest.done.get();
    }
    oldest.then();
  }
}

}  // namespace accel::detail
