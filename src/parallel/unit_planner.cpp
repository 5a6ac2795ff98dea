#include "parallel/unit_planner.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "base/regex.hpp"
#include "base/report.hpp"
#include "base/text.hpp"

namespace accel::detail {
namespace {

using Chooser = std::function<bool(const ModuleSummary&)>;

bool lies_in(std::string_view path, std::string_view module) {
  return module.empty() ||
         (path.starts_with(module) && (path.size() == module.size() || path[module.size()] == '.'));
}

// The innermost module that holds all uses of a weight, which may be tied.
std::string_view common_module_of(const WeightOutline& weight) {
  std::string_view home = parent_path(weight.names.front());
  for (const std::string& name : weight.names) {
    while (!lies_in(name, home)) home = parent_path(home);
  }
  return home;
}

// C++ joins namespaces with "::", and TorchScript with dots.
std::string plain_name(std::string_view type) {
  std::string name(type.substr(0, type.find('<')));
  for (size_t at = name.find("::"); at != std::string::npos; at = name.find("::", at)) {
    name.replace(at, 2, ".");
  }
  if (name.ends_with("Impl")) name.resize(name.size() - 4);
  return name;
}

std::vector<PlannedUnit> plan_by_modules(std::span<const ModuleName> modules,
                                         std::span<const WeightOutline> weights,
                                         std::span<const size_t> shardable,
                                         const Chooser& is_unit) {
  std::map<std::string_view, std::vector<size_t>> unplaced;
  for (const size_t index : shardable) unplaced[common_module_of(weights[index])].push_back(index);
  std::vector<PlannedUnit> units;
  std::map<std::string_view, size_t> unit_at;
  for (size_t index = modules.size(); index-- > 0;) {
    const ModuleName& module = modules[index];
    auto own = std::exchange(unplaced[module.path], {});
    if (own.empty()) continue;
    int64_t elements = 0;
    for (const size_t weight : own) elements += weights[weight].elements;
    if (module.path.empty() || is_unit({module.path, module.type, elements})) {
      std::ranges::sort(own);
      unit_at[module.path] = units.size();
      units.push_back({.weights = std::move(own), .enclosing = {}});
    } else {
      auto& outer = unplaced[parent_path(module.path)];
      outer.insert(outer.end(), own.begin(), own.end());
    }
  }
  for (const auto& [path, unit] : unit_at) {
    for (std::string_view outer = path; !outer.empty();) {
      outer = parent_path(outer);
      if (unit_at.contains(outer)) units[unit].enclosing.push_back(unit_at[outer]);
    }
  }
  return units;
}

// Modules are mostly registered in the order in which they run. So runs of whole layers make good
// units: small enough to stay in the cache and to leave most of the model sharded, and large enough
// to hide a message's latency.
std::vector<PlannedUnit> plan_by_order(std::span<const WeightOutline> weights,
                                       std::span<const size_t> shardable) {
  constexpr int64_t least = int64_t{1} << 16;
  constexpr int64_t most = int64_t{1} << 20;
  constexpr int64_t parts = 32;
  int64_t total = 0;
  for (const size_t index : shardable) total += weights[index].elements;
  const int64_t target = std::clamp(total / parts, least, most);
  std::vector<PlannedUnit> units;
  int64_t elements = 0;
  std::string_view last_module;
  for (const size_t index : shardable) {
    const std::string_view module = parent_path(weights[index].names.front());
    // A bias stays with its matrix, but a list of matrices in one module is cut.
    const bool continues = module == last_module && weights[index].elements < least;
    if (units.empty() || (elements >= target && !continues)) {
      units.emplace_back();
      elements = 0;
    }
    units.back().weights.push_back(index);
    elements += weights[index].elements;
    last_module = module;
  }
  return units;
}

}  // namespace

bool is_named(std::string_view type, std::string_view name) {
  const std::string full = plain_name(type);
  const std::string wanted = plain_name(name);
  return full == wanted || full.ends_with(wanted.starts_with('.') ? wanted : '.' + wanted);
}

std::vector<size_t> UnitPlanner::find_shardable(std::span<const ModuleName> modules,
                                                std::span<const WeightOutline> weights) {
  std::vector<size_t> shardable(weights.size());
  std::iota(shardable.begin(), shardable.end(), 0);  // NOLINT(*-use-ranges): not before C++23.
  if (settings_.ignored_modules.empty()) return shardable;
  std::vector<std::string> paths;
  for (const ModuleName& module : modules) {
    if (module.path.empty()) continue;
    paths.push_back(module.path);
    if (regex_groups(settings_.ignored_modules, module.path).empty()) continue;
    found_ignored_ = true;
    std::erase_if(shardable, [&](size_t index) {
      return std::ranges::any_of(weights[index].names,
                                 [&](const auto& name) { return lies_in(name, module.path); });
    });
  }
  if (!found_ignored_) {
    fail("ignored_modules is '{}', which matches no module's whole path. The nearest is '{}'.",
         printable(settings_.ignored_modules), nearest(settings_.ignored_modules, paths));
  }
  return shardable;
}

bool UnitPlanner::check_classes(std::span<const ModuleName> modules) {
  bool has_any = false;
  for (const std::string& name : settings_.classes) {
    if (std::ranges::any_of(modules,
                            [&](const auto& other) { return is_named(other.type, name); })) {
      has_any = true;
      classes_found_.insert(name);
    }
    if (classes_found_.contains(name)) continue;
    std::set<std::string> present;
    for (const ModuleName& module : modules) {
      const std::string full = plain_name(module.type);
      present.insert(full.substr(full.rfind('.') + 1));
    }
    fail("transformer_layer_cls_to_wrap names {}, which is not in the model. Its classes are: {}",
         printable(name), fmt::join(present, ", "));
  }
  return has_any;
}

std::vector<PlannedUnit> UnitPlanner::plan(std::span<const ModuleName> modules,
                                           std::span<const WeightOutline> weights) {
  const auto shardable = find_shardable(modules, weights);
  Chooser is_unit = settings_.is_unit;
  if (is_unit) return plan_by_modules(modules, weights, shardable, is_unit);
  if (settings_.policy == AutoWrapPolicy::NO_WRAP) {
    is_unit = [](const ModuleSummary&) { return false; };
  } else if (settings_.policy == AutoWrapPolicy::SIZE_BASED_WRAP) {
    is_unit = [&](const auto& module) { return module.num_params >= settings_.min_num_params; };
  } else if (settings_.policy && check_classes(modules)) {
    is_unit = [&](const ModuleSummary& module) {
      return std::ranges::any_of(settings_.classes,
                                 [&](const auto& name) { return is_named(module.type, name); });
    };
  } else {
    return plan_by_order(weights, shardable);
  }
  return plan_by_modules(modules, weights, shardable, is_unit);
}

}  // namespace accel::detail
