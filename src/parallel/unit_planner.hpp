// Groups weights into sharding units, which are gathered together.
#pragma once

#include <accel/detail/model_tensors.hpp>

#include <set>
#include <span>
#include <string>
#include <vector>

#include "config/settings.hpp"

namespace accel::detail {

struct WeightOutline {
  /// A tied weight has several.
  std::vector<std::string> names;
  int64_t elements = 0;
};

struct PlannedUnit {
  std::vector<size_t> weights;
  /// The units of enclosing modules, which are in use while this unit runs.
  std::vector<size_t> enclosing;
};

/// Whether a class, such as "ns::BlockImpl", matches a name, such as "Block".
bool is_named(std::string_view type, std::string_view name);

class UnitPlanner {
 public:
  /// How a unit reaches a rank, which decides its size where the settings do not.
  enum class Gathering : std::uint8_t { FromSharedMemory, ByMessage };

  explicit UnitPlanner(UnitSettings settings, Gathering gathering = Gathering::FromSharedMemory)
      : settings_(std::move(settings)), gathering_(gathering) {}

  /// Puts each weight outside `ignored_modules` into one unit. A tied weight's unit encloses all
  /// its uses. Throws if the settings name a class or module that no model so far has.
  std::vector<PlannedUnit> plan(std::span<const ModuleName> modules,
                                std::span<const WeightOutline> weights);

 private:
  std::vector<size_t> find_shardable(std::span<const ModuleName> modules,
                                     std::span<const WeightOutline> weights);
  /// Whether the model has a class to wrap.
  bool check_classes(std::span<const ModuleName> modules);

  UnitSettings settings_;
  Gathering gathering_;
  std::set<std::string> classes_found_;
  bool found_ignored_ = false;
};

}  // namespace accel::detail
