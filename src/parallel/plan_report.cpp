#include "parallel/plan_report.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.hpp"

namespace accel::detail {
namespace {

// Lines that differ only in the numbers in their names become one, with a count.
class PlanLines {
 public:
  void add(const std::string& name, const std::string& fate) {
    auto words = split(name, '.');
    std::ranges::replace_if(
        words, [](const std::string& word) { return parse_integer(word).has_value(); }, "*");
    const std::pair key(fmt::to_string(fmt::join(words, ".")), fate);
    if (names_[key].empty()) order_.push_back(key);
    names_[key].push_back(name);
  }

  [[nodiscard]] std::string text() const {
    std::string text;
    for (const auto& key : order_) {
      const auto& names = names_.at(key);
      text += fmt::format(
          "\n  {}: {}",
          printable(names.size() == 1 ? names[0]
                                      : fmt::format("{} ({} of them)", key.first, names.size())),
          key.second);
    }
    return text;
  }

 private:
  std::vector<std::pair<std::string, std::string>> order_;
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> names_;
};

std::string describe_cut(const Layout& layout, const Cut& cut) {
  return fmt::format("cut along dim {}{}, from {} to {}", cut.dim,
                     cut.parts.size() > 1 ? fmt::format(" in {} parts", cut.parts.size()) : "",
                     layout.sizes, layout.slice_sizes());
}

}  // namespace

std::string describe_plan(const ModelPlan& plan, const Mesh& mesh) {
  std::map<std::string, std::string> reasons;
  for (const GraphPlan& exported : plan.graphs) {
    if (!exported.graphs.empty())
      reasons.insert(exported.graphs[0].reasons.begin(), exported.graphs[0].reasons.end());
  }
  PlanLines lines;
  int64_t total = 0;
  for (const auto& [name, layout] : plan.layouts) {
    total += c10::multiply_integers(layout.sizes);
    if (layout.cut) {
      lines.add(name, describe_cut(layout, *layout.cut));
    } else if (mesh.size(Axis::Tensor) > 1 && layout.sizes.size() > 1) {
      lines.add(name,
                "whole, since " + (reasons.contains(name) ? reasons.at(name)
                                                          : "it is in no layer that can be cut"));
    }
  }
  for (const GraphPlan& exported : plan.graphs) {
    for (const std::string& module : exported.recomputed)
      lines.add(exported.prefix + module, "recomputed");
  }
  std::string text =
      fmt::format("accel: the plan for a model of {} parameters", total) + lines.text();
  for (size_t stage = 0; stage < plan.split_points.size(); ++stage)
    text +=
        fmt::format("\n  stage {} begins at {}", stage + 1, printable(plan.split_points[stage]));
  for (int rank = 0; rank < mesh.size(Axis::Pipeline); ++rank) {
    int64_t held = 0;
    for (const auto& [name, layout] : plan.layouts)
      held += layout.is_on(rank) ? layout.slice_elements() : 0;
    text += fmt::format(
        "\n  each rank{} holds {} parameters{}",
        mesh.size(Axis::Pipeline) > 1 ? fmt::format(" at place {} of the pipeline", rank) : "",
        held,
        plan.units.empty()
            ? ""
            : fmt::format(", before they are sharded {} ways", mesh.size(Axis::Shard)));
  }
  return text;
}

}  // namespace accel::detail
