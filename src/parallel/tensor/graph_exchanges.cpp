#include <ATen/Functions.h>

#include "graph/aliases.hpp"
#include "graph/functions.hpp"
#include "parallel/tensor/exchanges.hpp"
#include "parallel/tensor/graph_cuts.hpp"
#include "parallel/tensor/layers.hpp"

namespace accel::detail {
namespace {

using SharedGroup = std::shared_ptr<const TensorGroup>;

constexpr std::string_view graph_layer = "model";

at::Tensor join_parts(const std::vector<at::Tensor>& parts, int64_t dim) {
  return parts.size() == 1 ? parts[0] : at::cat(parts, dim);
}

std::vector<at::Tensor> parts_of(const at::Tensor& tensor, const Cut& cut, int64_t divisor) {
  if (cut.parts.size() == 1) return {tensor};
  auto sizes = cut.parts;
  for (int64_t& size : sizes) size /= divisor;
  return tensor.split_with_sizes(sizes, cut.dim);
}

at::Tensor take_slice(const SharedGroup& group, const at::Tensor& whole, const Cut& cut) {
  auto parts = parts_of(whole, cut, 1);
  for (at::Tensor& part : parts) {
    part = whole.requires_grad()
               ? exchange(group, graph_layer, part, {Move::Kind::TakeShare, cut.dim},
                          {Move::Kind::Gather, cut.dim})
               : part.chunk(group->size, cut.dim)[group->rank];
  }
  return join_parts(parts, cut.dim);
}

at::Tensor gather_slices(const SharedGroup& group, const at::Tensor& slice, const Cut& cut) {
  auto parts = parts_of(slice, cut, group->size);
  for (at::Tensor& part : parts)
    part = exchange(group, graph_layer, part, {Move::Kind::Gather, cut.dim},
                    {Move::Kind::TakeShare, cut.dim});
  return join_parts(parts, cut.dim);
}

class ExchangeWriter {
 public:
  ExchangeWriter(const Graph& graph, const GraphCuts& plan, SharedGroup group)
      : result(graph), plan_(plan), group_(std::move(group)), aliases_(graph), graph_(graph) {
    result.nodes.clear();
    for (size_t index = 0; index < graph.nodes.size(); ++index) {
      module_ = graph.nodes[index].module;
      const auto step = plan.steps.find(index);
      step != plan.steps.end() ? add_step(step->second) : add_whole(graph.nodes[index]);
    }
    for (Argument& output : result.outputs)
      output.change_values([&](ValueId& value) { value = whole(value); });
  }

  Graph result;

 private:
  ValueId new_value() {
    result.values.emplace_back();
    return {result.values.size() - 1};
  }

  // `work` gets the operands' values.
  ValueId add_call(const std::vector<Argument>& operands, ValueId made,
                   std::function<at::Tensor(const Values&)> work) {
    Node node{.target = "accel::exchange", .outputs = {{made}}, .module = module_};
    node.inputs.emplace_back("",
                             Argument{std::make_shared<const Closure>(Closure{std::move(work)})});
    for (const Argument& operand : operands) node.inputs.emplace_back("", operand);
    result.nodes.push_back(std::move(node));
    return made;
  }

  // Only a weight can be wanted whole where a rank has a slice.
  ValueId whole(ValueId value) {
    const auto cut = plan_.slices.find(value.index);
    if (cut == plan_.slices.end()) return value;
    return add_call({{value}}, new_value(),
                    [group = group_, how = cut->second](const Values& given) {
                      return gather_slices(group, given[0].toTensor(), how);
                    });
  }

  ValueId sliced(ValueId value, const Cut& cut) {
    if (const auto own = plan_.slices.find(value.index);
        own != plan_.slices.end() && own->second == cut)
      return value;
    return add_call({{whole(value)}}, new_value(), [group = group_, cut](const Values& given) {
      return take_slice(group, given[0].toTensor(), cut);
    });
  }

  // A whole value that meets slices gets a part of its gradient on each rank. Layers that read the
  // same one, such as query, key and value, share the sum.
  ValueId shared(ValueId value, bool is_layer_input) {
    if (!graph_.values[value.index].sizes) return value;
    if (const auto known = shared_.find(value.index); known != shared_.end()) return known->second;
    const ValueId made = add_call(
        {{whole(value)}}, new_value(), [group = group_, is_layer_input](const Values& given) {
          const at::Tensor& tensor = given[0].toTensor();
          return is_layer_input || tensor.requires_grad()
                     ? exchange(group, graph_layer, tensor, {}, {Move::Kind::Sum})
                     : tensor;
        });
    if (is_layer_input && !aliases_.is_written(value)) shared_[value.index] = made;
    return made;
  }

  void add_whole(Node node) {
    if (!reads_dynamic_size(graph_, node)) {
      for (auto& [name, argument] : node.inputs)
        argument.change_values([&](ValueId& value) { value = whole(value); });
    }
    result.nodes.push_back(std::move(node));
  }

  void add_step(const GraphCuts::Step& step) {
    using enum GraphCuts::Ending;
    Node node = step.call.node;
    if (step.ending == LookUp) return add_look_up(node);
    if (step.ending == Loss) return add_loss(step.call);
    const bool is_layer = std::ranges::any_of(step.call.sliced, [&](const auto& entry) {
      return graph_.values[entry.first].is_state && plan_.slices.contains(entry.first);
    });
    for (auto& [name, argument] : node.inputs) {
      argument.change_values([&](ValueId& value) {
        const auto cut = step.call.sliced.find(value.index);
        value =
            cut != step.call.sliced.end() ? sliced(value, cut->second) : shared(value, is_layer);
      });
    }
    adapt_to_slices(node, aliases_, group_->rank);
    if (step.ending == Nothing) return result.nodes.push_back(std::move(node));

    const ValueId made = *node.outputs[0].as<ValueId>();
    const Argument partial = node.outputs[0] = {new_value()};
    result.nodes.push_back(std::move(node));
    Argument bias = step.bias;
    bias.change_values([&](ValueId& value) { value = whole(value); });
    add_call(
        {partial, bias}, made, [group = group_, sums = step.ending == Sum](const Values& given) {
          const at::Tensor& own = given[0].toTensor();
          if (!sums)
            return gather_slices(group, own, {.dim = -1, .parts = {own.size(-1) * group->size}});
          const at::Tensor sum = exchange(group, graph_layer, own, {Move::Kind::Sum}, {});
          return given[1].isTensor() ? sum + given[1].toTensor().to(sum.scalar_type()) : sum;
        });
  }

  void add_look_up(const Node& node) {
    const Argument* padding = node.input("padding_idx");
    add_call({*node.input("weight"), *node.input("indices"),
              padding != nullptr ? *padding : Argument{int64_t{-1}}},
             *node.outputs[0].as<ValueId>(), [group = group_](const Values& given) {
               return embed_by_slice(group, "embedding", given[0].toTensor(), given[1].toTensor(),
                                     given[2].toInt());
             });
  }

  void add_loss(const SplitCall& call) {
    const Node& node = call.node;
    torch::nn::functional::CrossEntropyFuncOptions options;
    const auto constant = [&](const char* name, auto usual) {
      const Argument* given = node.input(name);
      const auto* held = given != nullptr ? given->as<decltype(usual)>() : nullptr;
      return held != nullptr ? *held : usual;
    };
    options.ignore_index(constant("ignore_index", options.ignore_index()))
        .label_smoothing(constant("label_smoothing", 0.0));
    const int64_t reduction = constant("reduction", int64_t{at::Reduction::Mean});
    if (reduction == at::Reduction::None) options.reduction(torch::kNone);
    if (reduction == at::Reduction::Sum) options.reduction(torch::kSum);
    const auto& [logits, cut] = *call.sliced.begin();
    add_call({{sliced({logits}, cut)}, node.inputs.at(1).second}, *node.outputs[0].as<ValueId>(),
             [group = group_, options](const Values& given) {
               const at::Tensor& own = given[0].toTensor();
               return parallel_cross_entropy(group, /*gathers=*/false, own, given[1].toTensor(),
                                             own.size(1) * group->size, options);
             });
  }

  const GraphCuts& plan_;
  SharedGroup group_;
  Aliases aliases_;
  const Graph& graph_;
  std::string module_;
  std::map<size_t, ValueId> shared_;
};

}  // namespace

Graph add_exchanges(const Graph& graph, const GraphCuts& plan, const SharedGroup& group) {
  return ExchangeWriter(graph, plan, group).result;
}

}  // namespace accel::detail
