// How ranks that have run out of data learn what the others do, so that they can do it too.
#pragma once

#include <optional>
#include <vector>

#include "comm/communicator.hpp"

namespace accel::detail {

struct TrainingCall {
  enum class Kind : std::uint8_t {
    Accumulate,
    Backward,
    ClipNorm,
    ClipValue,
    Step,
    ZeroGrad,
    SchedulerStep,
    ShouldStop,
    SaveState,
  };

  Kind kind{};
  /// The serial number of the optimizer or scheduler.
  int64_t object = 0;
  /// For `Accumulate` and `Backward`, whether the loader is at its end; for `ZeroGrad`,
  /// `set_to_none`; for `SaveState`, `safe_serialization`.
  bool flag = false;
  /// Clipping's limit and order, a step's rates, or a backward's `Accumulation::Start`.
  std::vector<double> numbers{};
  /// Indices in `WeightStore::all()`: the weights to clip, or those without a gradient.
  std::vector<int64_t> parameters{};
  bool in_micro_batch = false;
  /// For `SaveState`.
  std::string folder{};
};

/// One call of `join_uneven_inputs`.
class Join {
 public:
  explicit Join(Communicator& ranks) : ranks_(ranks) {}

  /// Collective, before each training call. Returns the call as all ranks are to make it. On a rank
  /// that is following, it only returns the call being followed.
  const TrainingCall& announce(const TrainingCall& own);

  /// Collective, on a rank that has finished. The next call of the others, or null if none is left.
  const TrainingCall* follow();
  [[nodiscard]] bool is_following() const { return is_following_; }

  /// The lowest rank that made the last call itself.
  [[nodiscard]] int leader() const { return leader_; }

 private:
  bool exchange(const TrainingCall* own);

  Communicator& ranks_;
  TrainingCall agreed_;
  int leader_ = 0;
  bool is_following_ = false;
};

}  // namespace accel::detail
