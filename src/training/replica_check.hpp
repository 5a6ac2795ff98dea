// Finds ranks that no longer train one model.
#pragma once

#include "weights/weight_store.hpp"

namespace accel::detail {

/// Which rows of a sparse embedding are compared. All of them would take longer than many steps.
enum class TableRows : std::uint8_t { All, InGradient };

/// Collective. Throws if a weight differs between ranks that should hold the same values. Unless
/// `is_exact`, a difference of rounding, as between unlike CPUs, is mended instead.
void require_identical_replicas(WeightStore& store, std::string_view call, bool is_exact,
                                TableRows rows = TableRows::All);

/// Decides which updates compare the replicas, so that this costs little on average.
class ReplicaCheck {
 public:
  /// Whether the program has written to a weight on this rank since the last update.
  [[nodiscard]] bool has_edits(WeightStore& store) const;
  /// Collective.
  void before_update(WeightStore& store, bool any_rank_has_edits, bool is_debug);
  void after_update(WeightStore& store, bool is_debug);

 private:
  int64_t updates_ = 0;
  /// The updates before which the program had written to a weight.
  int64_t edited_updates_ = 0;
  uint64_t versions_ = 0;
};

}  // namespace accel::detail
