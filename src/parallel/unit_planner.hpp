// Which weights are gathered together. It needs no tensors.
#pragma once

#include <accel/detail/model_tensors.hpp>

#include <set>
#include <span>
#include <string>
#include <vector>

#include "config/settings.hpp"

namespace accel::detail {

struct WeightOutline {
  /// Several if it is tied.
  std::vector<std::string> names;
  int64_t elements = 0;
};

struct PlannedUnit {
  std::vector<size_t> weights;
  /// The units of the modules around this one, whose weights are in use while it runs.
  std::vector<size_t> enclosing;
};

/// Whether a class, such as "ns::BlockImpl", goes by this name, such as "Block".
bool is_named(std::string_view type, std::string_view name);

class UnitPlanner {
 public:
  explicit UnitPlanner(UnitSettings settings) : settings_(std::move(settings)) {}

  /// Puts each weight into one unit, unless one of its modules is ignored. A tied weight goes to a
  /// unit around all its uses. Throws if the settings name a class or modules that neither this
  /// model nor an earlier one has.
  std::vector<PlannedUnit> plan(std::span<const ModuleName> modules,
                                std::span<const WeightOutline> weights);

 private:
  std::vector<size_t> find_shardable(std::span<const ModuleName> modules,
                                     std::span<const WeightOutline> weights);
  /// Whether this model has any of them.
  bool check_classes(std::span<const ModuleName> modules);

  UnitSettings settings_;
  std::set<std::string> classes_found_;
  bool found_ignored_ = false;
};

}  // namespace accel::detail
