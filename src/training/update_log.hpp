#pragma once

#include <torch/optim/optimizer.h>

#include <map>

namespace accel::detail {

/// When each prepared optimizer's step last took effect and was last skipped, on one clock.
class UpdateLog {
 public:
  struct Entry {
    int64_t applied_at = 0;
    int64_t skipped_at = 0;

    [[nodiscard]] bool last_was_skipped() const { return skipped_at > applied_at; }
  };

  [[nodiscard]] int64_t clock() const { return clock_; }
  [[nodiscard]] const std::map<torch::optim::Optimizer*, Entry>& entries() const {
    return entries_;
  }

  void add(torch::optim::Optimizer& optimizer) { entries_[&optimizer] = {}; }
  void remove(torch::optim::Optimizer& optimizer) { entries_.erase(&optimizer); }
  void record(torch::optim::Optimizer& optimizer, bool was_applied) {
    (was_applied ? entries_[&optimizer].applied_at : entries_[&optimizer].skipped_at) = ++clock_;
  }
  /// Keeps the optimizers, as if none had stepped.
  void forget_steps() {
    for (auto& [optimizer, entry] : entries_) entry = {};
  }

 private:
  std::map<torch::optim::Optimizer*, Entry> entries_;
  int64_t clock_ = 0;
};

}  // namespace accel::detail
