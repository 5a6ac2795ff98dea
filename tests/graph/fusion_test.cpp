// The passes of `compile` on graphs that are written by hand. tests/exported runs them on real
// models.
#include "graph/fusion.hpp"
#include "graph/interpreter.hpp"
#include "support/checks.hpp"

namespace accel::tests {
namespace {

using detail::Argument;

class Passes : public ::testing::Test {
 protected:
  Argument input(const at::Tensor& tensor) {
    inputs_.push_back(tensor.requires_grad_());
    graph.inputs.push_back({graph.values.size()});
    graph.values.emplace_back();
    return {graph.inputs.back()};
  }

  Argument call(const std::string& name, std::vector<std::pair<std::string, Argument>> arguments) {
    const Argument result{detail::ValueId{graph.values.size()}};
    graph.values.emplace_back();
    graph.nodes.push_back(
        {.target = "aten::" + name, .inputs = std::move(arguments), .outputs = {result}});
    return result;
  }
  Argument times(const Argument& self, const Argument& other) {
    return call("mul.Tensor", {{"self", self}, {"other", other}});
  }
  Argument plus(const Argument& self, const Argument& other) {
    return call("add.Tensor", {{"self", self}, {"other", other}});
  }
  static Argument list_of(int64_t number) { return {Argument::List{{number}}}; }

  Argument rms_norm(const Argument& x, const Argument& weight, int64_t dim) {
    const Argument squares = call("pow.Tensor_Scalar", {{"self", x}, {"exponent", {int64_t{2}}}});
    const Argument mean =
        call("mean.dim", {{"self", squares}, {"dim", list_of(dim)}, {"keepdim", {true}}});
    return times(times(x, call("rsqrt", {{"self", plus(mean, {0.25})}})), weight);
  }

  /// Expects the same results and gradients, and returns the functions that compiling has added.
  std::string compile(std::vector<Argument> outputs) {
    graph.outputs = std::move(outputs);
    const detail::Graph fused = detail::compiled(graph);
    const auto expected = run(graph);
    const auto actual = run(fused);
    for (size_t index = 0; index < expected.size(); ++index)
      EXPECT_TRUE(close(actual[index], expected[index], 1e-4));
    std::string added;
    for (const detail::Node& node : fused.nodes) {
      if (node.target.starts_with("accel::")) added += node.target.substr(7) + " ";
    }
    return added;
  }

  detail::Graph graph;

 private:
  [[nodiscard]] std::vector<at::Tensor> run(const detail::Graph& which) const {
    const detail::Interpreter interpreter(std::make_shared<detail::Graph>(which),
                                          {.recorded_device = "cpu"}, {});
    std::vector<at::Tensor> found;
    at::Tensor loss = at::zeros({});
    for (const c10::IValue& output : interpreter.run({inputs_.begin(), inputs_.end()}))
      loss = loss + found.emplace_back(output.toTensor()).view(-1).sin().sum();
    for (const at::Tensor& gradient : torch::autograd::grad({loss}, inputs_))
      found.push_back(gradient);
    return found;
  }

  std::vector<at::Tensor> inputs_;
};

TEST_F(Passes, FuseANormOnlyOverTheLastDimAndRunItPlainForOtherWeights) {
  const Argument x = input(at::randn({4, 4}));
  const Argument weight = input(at::randn({4}));
  EXPECT_EQ(compile({rms_norm(x, weight, -1), rms_norm(x, weight, 0),
                     rms_norm(x, input(at::randn({4, 1})), -1)}),
            "rms_norm rms_norm ");
}

TEST_F(Passes, FuseNothingWhosePartsAreUsedElsewhereOrWrittenBetween) {
  const Argument x = times(input(at::randn({3, 5})), {2.0});
  const Argument up = input(at::randn({3, 5}));
  const Argument free = times(up, call("silu", {{"self", x}}));
  const Argument shared = call("silu", {{"self", x}});
  const Argument other = plus(up, {1.0});
  const Argument early = call("silu", {{"self", x}});
  call("relu_", {{"self", other}});
  const Argument squared = call("silu", {{"self", x}});
  EXPECT_EQ(
      compile({free, times(shared, up), shared, times(early, other), times(squared, squared)}),
      "gate ");
}

TEST_F(Passes, FuseABatchNormWithItsResidualUnlessAWriteCouldBeSeen) {
  const Argument x = input(at::randn({6, 4}));
  const Argument weight = input(at::randn({4}));
  const Argument statistics = call("ones", {{"size", list_of(4)}});
  const auto norm = [&](bool trains = true) {
    return call("batch_norm",
                {{"input", x},
                 {"weight", weight},
                 {"bias", weight},
                 {"running_mean", trains ? statistics : call("clone", {{"self", statistics}})},
                 {"running_var", call("ones", {{"size", list_of(4)}})},
                 {"training", {trains}},
                 {"momentum", {0.1}},
                 {"eps", {0.01}},
                 {"cudnn_enabled", {false}}});
  };
  const auto relu = [&](const Argument& self) { return call("relu_", {{"self", self}}); };
  const auto add = [&](const Argument& self, const Argument& other) {
    return call("add_.Tensor", {{"self", self}, {"other", other}});
  };
  const Argument shortcut = norm();
  std::vector outputs{relu(add(shortcut, norm())), relu(norm()), relu(plus(x, norm()))};
  const Argument seen = times(x, {2.0});
  outputs.insert(outputs.end(), {relu(add(seen, norm())), seen, relu(norm(false)), statistics});
  const Argument early = norm();
  outputs.insert(outputs.end(), {call("clone", {{"self", statistics}}), relu(early)});
  EXPECT_EQ(compile(outputs), "batch_norm_add_relu batch_norm_relu batch_norm_add_relu ");
}

TEST_F(Passes, PutChannelsLastUnlessAWriteThroughAViewWouldShowIt) {
  const Argument images = call("conv2d", {{"input", input(at::randn({2, 3, 5, 5}))},
                                          {"weight", input(at::randn({4, 3, 2, 2}))}});
  const Argument flat = call("view", {{"self", images}, {"size", list_of(-1)}});
  EXPECT_EQ(compile({flat, images}), "channels_last contiguous contiguous ");
  call("relu_", {{"self", flat}});
  EXPECT_EQ(compile({images}), "");
}

}  // namespace
}  // namespace accel::tests
