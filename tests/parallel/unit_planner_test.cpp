#include "parallel/unit_planner.hpp"

#include <fmt/ranges.h>

#include <random>

#include "support/checks.hpp"

namespace accel::tests {
namespace {

using detail::ModuleName;
using detail::UnitPlanner;
using detail::UnitSettings;
using detail::WeightOutline;
using enum AutoWrapPolicy;

struct Units : ::testing::Test {
  /// Each unit as its weights' numbers, with a `<` for each unit around it.
  [[nodiscard]] std::set<std::string> plan(const UnitSettings& settings) const {
    std::set<std::string> units;
    for (const auto& unit : UnitPlanner(settings).plan(modules, weights)) {
      units.insert(fmt::format("{}{}", fmt::join(unit.weights, ""),
                               std::string(unit.enclosing.size(), '<')));
    }
    return units;
  }

  std::vector<ModuleName> modules{{"", "GptImpl"},
                                  {"embed", "torch::nn::EmbeddingImpl"},
                                  {"h", "torch::nn::ModuleListImpl"},
                                  {"h.1", "my::BlockImpl<float>"},
                                  {"h.1.up", "torch::nn::LinearImpl"},
                                  {"h.10", "my::BlockImpl<float>"},
                                  {"head", "torch::nn::LinearImpl"}};
  std::vector<WeightOutline> weights{{{"embed.weight", "head.weight"}, 500},
                                     {{"h.1.gain"}, 5},
                                     {{"h.1.up.weight"}, 100},
                                     {{"h.10.gain"}, 50},
                                     {{"head.bias"}, 5}};
};

using Plan = std::set<std::string>;

TEST_F(Units, FollowClassNamesInAnySpelling) {
  for (const char* name : {"Block", "BlockImpl", "my::Block", "my::BlockImpl<float>"}) {
    EXPECT_EQ(plan({.policy = TRANSFORMER_BASED_WRAP, .classes = {name}}),
              (Plan{"04", "12<", "3<"}));
  }
  EXPECT_TRUE(detail::is_named("__torch__.torch.nn.___torch_mangle_3.Linear", "Linear"));
  EXPECT_FALSE(detail::is_named("my::ResBlockImpl", "Block"));
  EXPECT_TRUE(refuses(
      [&] { return plan({.policy = TRANSFORMER_BASED_WRAP, .classes = {"Block", "Layer"}}); },
      {"names Layer", "Block, Embedding, Gpt, Linear, ModuleList"}));
}

TEST_F(Units, NeedAClassOnlyInTheFirstModel) {
  UnitPlanner planner({.policy = TRANSFORMER_BASED_WRAP, .classes = {"Block"}});
  planner.plan(modules, weights);
  EXPECT_EQ(planner.plan({{{"", "Critic"}}}, {{{{"weight"}, 3}}}).size(), 1);
}

TEST_F(Units, FollowSizesAPredicateOrNothing) {
  EXPECT_EQ(plan({.policy = SIZE_BASED_WRAP, .min_num_params = 55}), (Plan{"04", "13<", "2<<"}));
  EXPECT_EQ(plan({.policy = NO_WRAP}), Plan{"01234"});
  EXPECT_EQ(plan({.is_unit = [](const ModuleSummary& module) { return module.path == "head"; }}),
            (Plan{"0123", "4<"}));
}

TEST_F(Units, LeaveOutIgnoredModulesAndWhatIsTiedToThem) {
  EXPECT_EQ(plan({.ignored_modules = R"(h\.1|head)"}), Plan{"3"});
  EXPECT_TRUE(refuses([&] { return plan({.ignored_modules = "hea"}); }, {"no module", "'head'"}));
}

void make_random_model(std::mt19937& random, std::vector<detail::ModuleName>& modules,
                       std::vector<detail::WeightOutline>& weights) {
  modules = {{"", "Root"}};
  weights.clear();
  for (int index = 0; index < 60; ++index) {
    const std::string parent = modules[random() % modules.size()].path;
    const auto path = fmt::format("{}{}m{}", parent, parent.empty() ? "" : ".", index);
    modules.push_back({path, random() % 4 == 0 ? "Block" : "Other"});
    if (!weights.empty() && random() % 9 == 0) {
      weights[random() % weights.size()].names.push_back(path + ".tied");
    }
    weights.push_back({{path + ".weight"}, int64_t{1} << (random() % 21)});
  }
  modules.back().type = "Block";
}

TEST_F(Units, HoldEachWeightOnceAndAreSmallWhenChosenAutomatically) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    make_random_model(random, modules, weights);
    for (const UnitSettings& settings :
         {UnitSettings{}, UnitSettings{.policy = SIZE_BASED_WRAP, .min_num_params = 1000},
          UnitSettings{.policy = TRANSFORMER_BASED_WRAP, .classes = {"Block"}}}) {
      Numbers placed;
      for (const auto& unit : UnitPlanner(settings).plan(modules, weights)) {
        int64_t elements = 0;
        for (const size_t index : unit.weights) {
          placed.push_back(static_cast<int64_t>(index));
          elements += weights[index].elements;
        }
        ASSERT_GT(elements, 0);
        if (!settings.policy) {
          ASSERT_LT(elements, 2 << 20);
        }
      }
      std::ranges::sort(placed);
      ASSERT_EQ(placed, count_to(std::ssize(weights)));
    }
  }
}

}  // namespace
}  // namespace accel::tests
