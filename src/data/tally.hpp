#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace accel::detail {

/// The rows that the ranks got in one pass. With it, results that each rank has collected can be
/// put back in the order of the data.
class Tally {
 public:
  /// Records a round. `rows` has each data rank's number of samples.
  void add(const std::vector<int64_t>& rows, int64_t own_rows, int64_t own_padding);

  [[nodiscard]] bool is_empty() const { return runs_.empty(); }
  [[nodiscard]] bool has_padding() const;
  /// The number of rows that this rank got, padding included.
  [[nodiscard]] int64_t own_rows() const;
  /// The indices of this rank's rows that are not padding.
  [[nodiscard]] std::vector<int64_t> own_real_rows() const;
  /// Where each sample is among the ranks' results, laid end to end. Empty unless every rank has
  /// `counts[rank]` samples.
  [[nodiscard]] std::vector<int64_t> data_order(std::span<const int64_t> counts) const;

 private:
  struct Run {
    std::vector<int64_t> rows;
    int64_t own_rows = 0;
    int64_t own_padding = 0;
    int64_t rounds = 1;
  };

  std::vector<Run> runs_;
  bool is_too_long_ = false;
};

}  // namespace accel::detail
