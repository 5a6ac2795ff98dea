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
/// The ranks of a host keep one copy of the optimizer's state in shared memory, so `torch::save`
/// sees all of it. In each turn every rank updates one chunk of the weights, and passes it to the
/// others through a cache-sized mailbox. Weights stay private, so a program may write to them.
class SharedUpdate {
 public:
  SharedUpdate() = default;
  SharedUpdate(const SharedUpdate&) = delete;
  SharedUpdate& operator=(const SharedUpdate&) = delete;
  ~SharedUpdate() { stop_sharing(); }

  /// Collective. All ranks must have entered `step`, since one may be saving the state until then.
  /// Returns false without updating if there is no state or not enough shared memory.
  bool apply(HostGroup& host, torch::optim::Optimizer& optimizer,
             std::span<const WeightUpdate> updates);

  /// Makes the optimizer's state private. Call it before anything else writes to the state.
  void stop_sharing();

 private:
  struct Home {
    at::Tensor weight;  // Keeps the key from being reused.
    std::vector<at::Tensor> state;
    std::vector<int64_t> versions;
  };

  bool make_homes(HostGroup& host, std::span<const WeightUpdate> updates);
  void move_state_home(HostGroup& host, std::span<const WeightUpdate> updates,
                       const std::vector<std::vector<Piece>>& chunks);

  std::unordered_map<void*, Home> homes_;
  std::vector<std::shared_ptr<SharedSegment>> segments_;
  std::shared_ptr<SharedSegment> mailboxes_;
  int64_t turns_ = 0;
  bool out_of_memory_ = false;
};

}  // namespace accel::detail
