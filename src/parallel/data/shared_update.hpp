#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "comm/shm/host_group.hpp"
#include "optim/fused_step.hpp"

namespace accel::detail {

/// Updates each weight once per host rather than once per rank.
///
/// The ranks of a host keep one copy of the optimizer's state in shared memory, so each sees all of
/// it and `torch::save` writes it whole. In each turn every rank updates a stretch of the elements
/// and posts the new values in a mailbox, small enough to stay in the cache, for the others.
/// Weights stay private, so a program may write to them as it would in one process.
class SharedUpdate {
 public:
  SharedUpdate() = default;
  SharedUpdate(const SharedUpdate&) = delete;
  SharedUpdate& operator=(const SharedUpdate&) = delete;
  ~SharedUpdate() { stop_sharing(); }

  /// Collective. All ranks must have entered this step, since another may be saving the state until
  /// then. Returns false, having updated nothing, if there is no state or not enough memory.
  bool apply(HostGroup& host, torch::optim::Optimizer& optimizer,
             std::span<const WeightUpdate> updates);

  /// Makes the state this rank's own, as it must be before anything else writes to it.
  void stop_sharing();

 private:
  struct Home {
    at::Tensor weight;  // Keeps the key from being reused.
    std::vector<at::Tensor> state;
    std::vector<int64_t> versions;
  };

  bool make_homes(HostGroup& host, std::span<const WeightUpdate> updates);
  void move_state_home(HostGroup& host, std::span<const WeightUpdate> updates,
                       const std::vector<std::vector<Piece>>& stretches);

  std::unordered_map<void*, Home> homes_;
  std::vector<std::shared_ptr<SharedSegment>> segments_;
  std::shared_ptr<SharedSegment> mailboxes_;
  int64_t turns_ = 0;
  bool out_of_memory_ = false;
};

}  // namespace accel::detail
