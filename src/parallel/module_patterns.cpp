#include "parallel/module_patterns.hpp"

#include <algorithm>

#include "base/report.hpp"
#include "base/text.hpp"

namespace accel::detail {

ModulePatterns::ModulePatterns(const Settings& settings) {
  const ModelParallelSettings& sizes = settings.model_parallel;
  for (const auto& [pattern, style] : sizes.tensor_plan) {
    if (sizes.tensor_size > 1)
      unmatched_[pattern] = "tp_plan names {}, but no prepared model has such a module";
  }
  for (const std::string& pattern : sizes.split_points) {
    if (sizes.pipeline_size > 1)
      unmatched_[pattern] = "pp_split_points names {}, but no prepared model has such a module";
  }
  for (const std::string& pattern : settings.recompute_modules) {
    if (settings.activation_checkpointing.value_or(true))
      unmatched_[pattern] = "recompute_modules names {}, but no prepared model has such a module";
  }
}

bool ModulePatterns::matches(const std::string& pattern, const std::string& path) {
  const auto wanted = split(pattern, '.');
  const auto names = split(path, '.');
  const bool is_match =
      wanted.size() <= names.size() &&
      std::equal(wanted.rbegin(), wanted.rend(), names.rbegin(),
                 [](const auto& word, const auto& name) { return word == "*" || word == name; });
  if (is_match) unmatched_.erase(pattern);
  return is_match;
}

void ModulePatterns::require_all_matched() const {
  if (!unmatched_.empty())
    fail(fmt::runtime(unmatched_.begin()->second), printable(unmatched_.begin()->first));
}

}  // namespace accel::detail
