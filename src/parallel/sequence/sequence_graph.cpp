#include "graph/functions.hpp"
#include "graph/pattern.hpp"
#include "parallel/sequence/sequence_plan.hpp"
#include "tuning/adapter.hpp"

namespace accel::detail {
namespace {

Argument closure_argument(std::function<at::Tensor(const Values&)> call) {
  return {std::make_shared<const Closure>(Closure{std::move(call)})};
}

class SequenceWriter {
 public:
  SequenceWriter(const Graph& graph, const SequencePlan& plan, AttentionExchange exchange)
      : result(graph),
        graph_(graph),
        aliases_(graph),
        positions_(plan.positions),
        exchange_(exchange) {
    result.nodes.clear();
    const DataFlow flow(graph);
    for (const ValueId input : graph.inputs) {
      if (!graph.values[input.index].is_state) expose(input, /*is_input=*/true);
    }
    for (size_t index = 0; index < graph.nodes.size(); ++index) {
      // A block that is recomputed would otherwise keep a gathered tensor for a later one.
      if (std::exchange(module_, graph.nodes[index].module) != module_) gathered_.clear();
      const auto step = plan.steps.find(index);
      step != plan.steps.end() ? add_step(step->second.first, step->second.second)
                               : add_whole(graph.nodes[index]);
      for (const Argument& made : graph.nodes[index].outputs) {
        made.for_each_value([&](ValueId value) {
          const auto& users = flow.users[value.index];
          if (users.size() > 1 && users.back() == graph.nodes.size())
            expose(value, /*is_input=*/false);
        });
      }
    }
    for (Argument& output : result.outputs) {
      output.change_values([&](ValueId& value) {
        value = exposed_.contains(value.index) ? exposed_.at(value.index).outside : whole(value);
      });
    }
  }

  Graph result;

 private:
  struct Exposed {
    ValueId outside{}, inside{};
  };

  [[nodiscard]] GraphValue own_part_of(ValueId value, const Cut& cut) const {
    GraphValue part{.sizes = graph_.values[value.index].sizes};
    if (part.sizes) {
      int64_t& size = part.sizes->at(cut.dim);
      size = size / positions_->length() * positions_->own_count();
    }
    return part;
  }

  // Each part of the cut has the positions as its outer dim.
  ValueId add_move(ValueId from, GraphValue made, const Cut& cut, bool gathers) {
    const auto move = [positions = positions_, cut, gathers](const Values& given) {
      const at::Tensor& tensor = given[0].toTensor();
      const int64_t count = gathers ? positions->own_count() : positions->length();
      const auto moved = [&](const at::Tensor& all, int64_t dim) {
        return gathers ? positions->gather(all, dim) : positions->take(all, dim);
      };
      if (tensor.size(cut.dim) == count) return moved(tensor, cut.dim);
      return moved(tensor.unflatten(cut.dim, {std::ssize(cut.parts), count, -1}), cut.dim + 1)
          .flatten(cut.dim, cut.dim + 2);
    };
    result.values.push_back(std::move(made));
    const ValueId value{result.values.size() - 1};
    result.nodes.push_back(
        {.target = "accel::move_positions",
         .inputs = {{"self", {from}}, {"dim", {cut.dim}}, {"", closure_argument(move)}},
         .outputs = {{value}},
         .module = module_});
    return value;
  }

  // The program can ask for this value's gradient. So all uses start from the whole tensor, and
  // their gradients are averaged before they reach it.
  void expose(ValueId value, bool is_input) {
    if (aliases_.is_written(value) || !graph_.values[value.index].sizes) return;
    const auto average = [group = positions_->group(), is_input](const Values& given) {
      constexpr std::string_view user = "a model under cp_size or sp_size";
      const at::Tensor& tensor = given[0].toTensor();
      if (tensor.requires_grad()) {
        return exchange(group, user, tensor, {},
                        {.kind = Move::Kind::Sum, .factor = 1.0 / group->size});
      }
      if (is_input && tensor.scalar_type() != at::kBool) require_same_input(*group, user, tensor);
      return tensor;
    };
    const ValueId outside = whole(value);
    const ValueId inside{result.values.size()};
    result.values.push_back({.sizes = graph_.values[value.index].sizes});
    result.nodes.push_back({.target = "accel::exchange",
                            .inputs = {{"", {outside}}, {"", closure_argument(average)}},
                            .outputs = {{inside}},
                            .module = module_});
    exposed_[value.index] = {.outside = outside, .inside = inside};
    cuts_.erase(value.index);
  }

  ValueId whole(ValueId value) {
    if (exposed_.contains(value.index)) return exposed_.at(value.index).inside;
    const auto cut = cuts_.find(value.index);
    if (cut == cuts_.end()) return value;
    if (!gathered_.contains(value.index))
      gathered_[value.index] =
          add_move(value, graph_.values[value.index], cut->second, /*gathers=*/true);
    return gathered_.at(value.index);
  }

  ValueId sliced(ValueId value, const Cut& cut) {
    if (cuts_.contains(value.index) && cuts_.at(value.index) == cut) return value;
    const auto key = std::tuple(value.index, cut.dim, cut.parts.size());
    if (!taken_.contains(key) || aliases_.is_written(value))
      taken_[key] = add_move(whole(value), own_part_of(value, cut), cut, /*gathers=*/false);
    return taken_.at(key);
  }

  void add_whole(Node node) {
    for (auto& [name, argument] : node.inputs)
      argument.change_values([&](ValueId& value) { value = whole(value); });
    result.nodes.push_back(std::move(node));
  }

  void add_step(const SplitCall& call, const Cut& cut) {
    Node node = call.node;
    for (auto& [name, argument] : node.inputs) {
      argument.change_values([&](ValueId& value) {
        const auto own = call.sliced.find(value.index);
        value = own != call.sliced.end() ? sliced(value, own->second) : whole(value);
      });
    }
    for (const Argument& output : node.outputs) {
      output.for_each_value([&](ValueId value) {
        cuts_[value.index] = cut;
        result.values[value.index] = own_part_of(value, cut);
      });
    }
    adapt_to_slices(node, aliases_, positions_->group()->rank);
    if (LoraLayer::any_has_dropout() &&
        std::ranges::count(LinearCall::operators(),
                           node.target.substr(node.target.rfind(':') + 1)) > 0)
      node.stream = mix_seed(0, positions_->group()->rank) | 1U;
    if (node.target == "accel::attention") bind_attention(node);
    result.nodes.push_back(std::move(node));
  }

  // A trace lists the arguments in their order, and leaves out defaults.
  void bind_attention(Node& node) const {
    AttentionCall usual{
        .query = {}, .key = {}, .value = {}, .is_causal = node.input("is_causal") != nullptr};
    if (const Argument* dropout = node.input("dropout_p")) usual.dropout = *dropout->as<double>();
    if (const Argument* scale = node.input("scale")) usual.scale = *scale->as<double>();
    const bool has_mask = node.input("attn_mask") != nullptr;
    node.inputs.emplace_back("", closure_argument([usual, has_mask, positions = positions_,
                                                   exchange = exchange_](const Values& given) {
                               AttentionCall call = usual;
                               call.query = given[0].toTensor();
                               call.key = given[1].toTensor();
                               call.value = given[2].toTensor();
                               if (has_mask) call.mask = given[3].toTensor();
                               return attend_across_ranks(positions, exchange, std::move(call));
                             }));
  }

  const Graph& graph_;
  Aliases aliases_;
  std::shared_ptr<const Positions> positions_;
  AttentionExchange exchange_;
  std::string module_;
  /// By value: its cut if a rank has only its own positions, and its other forms.
  std::map<size_t, Cut> cuts_;
  std::map<size_t, ValueId> gathered_;
  std::map<size_t, Exposed> exposed_;
  std::map<std::tuple<size_t, int64_t, size_t>, ValueId> taken_;
};

}  // namespace

Graph divide_sequence(const Graph& graph, const SequencePlan& plan, AttentionExchange exchange) {
  return SequenceWriter(graph, plan, exchange).result;
}

}  // namespace accel::detail
