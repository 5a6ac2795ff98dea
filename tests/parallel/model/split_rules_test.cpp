// Where a rule applies to a random operator, each rank must get its slice of the whole result.
#include "parallel/tensor/split_rules.hpp"

#include <random>
#include <set>

#include "graph/interpreter.hpp"
#include "support/checks.hpp"

namespace accel::tests {
namespace {

using detail::Argument;
using detail::Cut;
using detail::ValueId;

class SlicedCalls : public ::testing::Test {
 protected:
  int64_t draw(int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(random_);
  }

  static Argument list_of(const Numbers& numbers) {
    Argument::List list;
    for (const int64_t number : numbers) list.push_back({number});
    return {list};
  }

  // One to four sizes with this product.
  Numbers factors_of(int64_t product) {
    Numbers sizes(draw(1, 4), 1);
    for (int64_t factor = 2; product > 1; ++factor) {
      for (; product % factor == 0; product /= factor)
        sizes[draw(0, std::ssize(sizes) - 1)] *= factor;
    }
    return sizes;
  }

  detail::Node draw_node(const at::Tensor& x) {
    const int64_t dim = draw(-x.dim(), x.dim() - 1);
    const int64_t start = draw(0, x.size(dim) - 1);
    const Argument self{ValueId{0}};
    const Argument along{dim};
    const Argument twice{Argument::List{self, self}};
    const std::vector<detail::Node> nodes{
        {"aten::reshape", {{"self", self}, {"shape", list_of(factors_of(x.numel()))}}},
        {"aten::unflatten.int",
         {{"self", self}, {"dim", along}, {"sizes", list_of(factors_of(x.size(dim)))}}},
        {"aten::unsqueeze", {{"self", self}, {"dim", along}}},
        {"aten::transpose.int",
         {{"self", self}, {"dim0", along}, {"dim1", {draw(0, x.dim() - 1)}}}},
        {"aten::select.int", {{"self", self}, {"dim", along}, {"index", {start}}}},
        {"aten::slice.Tensor",
         {{"self", self},
          {"dim", along},
          {"start", {start}},
          {"end", {draw(start + 1, x.size(dim))}}}},
        {"aten::softmax.int", {{"self", self}, {"dim", along}}},
        {"aten::mean.dim",
         {{"self", self}, {"dim", list_of({dim})}, {"keepdim", {start % 2 == 0}}}},
        {"aten::repeat_interleave.self_int",
         {{"self", self}, {"repeats", {draw(1, 3)}}, {"dim", along}}},
        {"aten::cat", {{"tensors", twice}, {"dim", along}}},
        {"aten::stack", {{"tensors", twice}, {"dim", along}}}};
    detail::Node node = nodes[draw(0, std::ssize(nodes) - 1)];
    node.outputs = {{ValueId{1}}};
    return node;
  }

  static at::Tensor run(const detail::Node& node, const at::Tensor& x) {
    const auto graph = std::make_shared<detail::Graph>(detail::Graph{
        .values = {{}, {}}, .inputs = {{0}}, .nodes = {node}, .outputs = node.outputs});
    return detail::Interpreter(graph, {.recorded_device = "cpu"}, {}).run({x})[0].toTensor();
  }

  static at::Tensor slice_of(const at::Tensor& whole, const Cut& cut, int64_t rank, int64_t ranks) {
    auto parts = whole.split_with_sizes(cut.parts, cut.dim);
    for (at::Tensor& part : parts) part = part.chunk(ranks, cut.dim).at(rank);
    return at::cat(parts, cut.dim);
  }

 private:
  std::mt19937 random_{0};  // NOLINT(*-random-generator-seed, cert-msc*)
};

TEST_F(SlicedCalls, GiveEachRankItsSliceOfTheWholeResult) {
  std::set<std::string> applied;
  for (int trial = 0; trial < 6000; ++trial) {
    const int64_t ranks = draw(2, 3);
    const at::Tensor x = at::randn(factors_of(72), at::kDouble);
    const detail::Node node = draw_node(x);
    const at::Tensor whole = run(node, x);
    if (whole.dim() == 0) continue;
    const int64_t dim = draw(0, whole.dim() - 1);
    if (whole.size(dim) % ranks != 0) continue;
    const int64_t first = ranks * draw(1, whole.size(dim) / ranks);
    Cut cut{.dim = dim, .parts = {first, whole.size(dim) - first}};
    std::erase(cut.parts, 0);
    detail::Graph graph;
    graph.values = {{.sizes = x.sizes().vec()}, {.sizes = whole.sizes().vec()}};
    const auto call = split_call(graph, node, {&cut, 1}, {.of = ranks});
    if (!call) continue;
    applied.insert(node.target);
    for (int64_t rank = 0; rank < ranks; ++rank) {
      ASSERT_TRUE(close(run(call->node, slice_of(x, call->sliced.at(0), rank, ranks)),
                        slice_of(whole, cut, rank, ranks)))
          << node.target << " from " << x.sizes() << " to " << whole.sizes() << ", cut along "
          << dim;
    }
  }
  EXPECT_EQ(applied.size(), 11);
}

}  // namespace
}  // namespace accel::tests
