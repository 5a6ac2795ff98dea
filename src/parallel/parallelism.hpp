#pragma once

#include "parallel/data/data_parallel.hpp"
#include "parallel/models.hpp"

namespace accel::detail {

/// The parts that spread the prepared models over the job, set up from its settings.
struct Parallelism {
  /// Collective.
  Parallelism(const Job& job, const Settings& settings);

  WeightStore weights;
  DataParallel data;
  Models models;

 private:
  Parallelism(const Job& job, const Settings& settings, GradientReducer::Settings traffic);
};

/// Throws if `tp_size`, `pp_size`, `cp_size` or `sp_size` is above 1.
void require_no_model_parallelism(const Job& job, std::string_view call);

}  // namespace accel::detail
