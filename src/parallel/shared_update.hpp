#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "comm/host_group.hpp"
#include "optim/fused_step.hpp"

namespace accel::detail {

/// Updates each weight once per host rather than once per rank.
///
/// The ranks of a host keep one copy of the optimizer's state in shared memory, so each sees all of
/// it and `torch::save` writes it whole. Each updates a stretch of the elements and publishes the
/// new values, which the others copy. Weights stay private, so a program may write to them as it
/// would in one process.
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
    at::Tensor published;
    std::vector<at::Tensor> state;
    std::vector<int64_t> versions;
  };

  bool make_homes(HostGroup& host, std::span<const WeightUpdate> updates);
  static void move_state_home(const WeightUpdate& update, Home& home, Range own);

  std::unordered_map<void*, Home> homes_;
  std::vector<std::shared_ptr<SharedSegment>> segments_;
  bool out_of_memory_ = false;
};

}  // namespace accel::detail
