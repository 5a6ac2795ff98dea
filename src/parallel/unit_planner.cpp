#include "parallel/unit_planner.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>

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

// The modules that a model repeats, such as a transformer's layers. A block has siblings of its
// class, no module inside it is repeated more often, and it is at most half of the model.
std::set<std::string_view> find_blocks(std::span<const ModuleName> modules,
                                       std::span<const WeightOutline> weights) {
  std::map<std::string_view, int64_t> elements;
  std::set<std::string_view> with_children;
  int64_t total = 0;
  for (const WeightOutline& weight : weights) {
    total += weight.elements;
    for (auto path = parent_path(weight.names.front()); !path.empty(); path = parent_path(path)) {
      elements[path] += weight.elements;
      with_children.insert(parent_path(path));
    }
  }
  std::map<std::pair<std::string_view, std::string_view>, int> siblings;
  for (const ModuleName& module : modules) {
    if (with_children.contains(module.path)) ++siblings[{parent_path(module.path), module.type}];
  }
  std::map<std::string_view, int> most_inside;
  std::set<std::string_view> blocks;
  for (const ModuleName& module : std::views::reverse(modules)) {
    if (module.path.empty() || !with_children.contains(module.path)) continue;
    const int repeats = siblings[{parent_path(module.path), module.type}];
    const int inside = most_inside[module.path];
    if (repeats > 1 && repeats >= inside && 2 * elements[module.path] <= total)
      blocks.insert(module.path);
    int& around = most_inside[parent_path(module.path)];
    around = std::max({around, repeats, inside});
  }
  return blocks;
}

// Modules are mostly registered in the order in which they run. So runs of whole layers make good
// units: small enough to leave most of the model sharded, and large enough to hide a message's
// latency. A unit ends once it has `most` elements or 1/32 of the model, but not inside a block.
std::vector<PlannedUnit> plan_by_order(std::span<const WeightOutline> weights,
                                       std::span<const size_t> shardable, int64_t most,
                                       const std::set<std::string_view>& blocks) {
  constexpr int64_t least = int64_t{1} << 16;
  constexpr int64_t parts = 32;
  int64_t total = 0;
  for (const size_t index : shardable) total += weights[index].elements;
  const int64_t target = std::clamp(total / parts, least, most);
  std::vector<PlannedUnit> units;
  int64_t elements = 0;
  std::string_view last_module;
  for (const size_t index : shardable) {
    std::string_view module = parent_path(weights[index].names.front());
    for (auto outer = module; !outer.empty(); outer = parent_path(outer)) {
      if (blocks.contains(outer)) module = outer;
    }
    // A bias stays with its matrix, but a list of matrices in one module is cut.
    const bool continues =
        module == last_module && (weights[index].elements < least || blocks.contains(module));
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
  } else if (gathering_ == Gathering::ByMessage) {
    return plan_by_order(weights, shardable, int64_t{1} << 24, find_blocks(modules, weights));
  } else {
    // Such a unit is still in the cache when it is used.
    return plan_by_order(weights, shardable, int64_t{1} << 20, {});
  }
  return plan_by_modules(modules, weights, shardable, is_unit);
}

}  // namespace accel::detail
