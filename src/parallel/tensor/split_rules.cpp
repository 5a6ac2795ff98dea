#include "parallel/tensor/split_rules.hpp"

#include <algorithm>
#include <set>

#include "graph/operators.hpp"

namespace accel::detail {
namespace {

using Sizes = std::vector<int64_t>;

// The elements in some dims: the product of the fixed sizes, and the dynamic ones.
std::pair<int64_t, std::multiset<int64_t>> count_after(const Sizes& sizes, int64_t dim) {
  std::pair<int64_t, std::multiset<int64_t>> count{1, {}};
  for (const int64_t size : std::span(sizes).subspan(dim + 1)) {
    if (size < 0) count.second.insert(size);
    if (size >= 0) count.first *= size;
  }
  return count;
}

// The cut of `from` that gives each rank the elements that `cut` gives it after a reshape to `to`.
std::optional<Cut> cut_before_reshape(const Sizes& from, const Sizes& to, Cut cut, int64_t ranks) {
  constexpr int64_t most_repeats = 1 << 12;
  if (std::ranges::count(cut.parts, cut.parts[0]) == std::ssize(cut.parts)) cut.parts.resize(1);
  const auto [inner, dynamic] = count_after(to, cut.dim);
  const int64_t period = inner * c10::sum_integers(cut.parts);
  for (int64_t dim = 0; dim < std::ssize(from) && period > 0; ++dim) {
    const auto [own_inner, own_dynamic] = count_after(from, dim);
    const int64_t span = from[dim] * own_inner;
    if (span <= 0 || own_dynamic != dynamic || span % period != 0 || span / period > most_repeats)
      continue;
    Cut found{.dim = dim};
    bool divides = true;
    for (int64_t repeat = 0; repeat < span / period; ++repeat) {
      for (const int64_t part : cut.parts) {
        divides = divides && part * inner % (own_inner * ranks) == 0;
        found.parts.push_back(part * inner / own_inner);
      }
    }
    if (divides) return found;
  }
  return std::nullopt;
}

// Each rule returns whether it applies, and then has completed `call`.
class SplitRules {
 public:
  SplitRules(const Graph& graph, const Node& node, std::span<const Cut> results, Share share,
             Sizes result, Sizes first)
      : call{.node = node},
        graph_(graph),
        node_(node),
        results_(results),
        cut_(results[0]),
        share_(share),
        result_(std::move(result)),
        first_(std::move(first)) {}

  /// Each operand has the result's dim, or is broadcast along it.
  bool element_wise() {
    return std::ranges::all_of(node_.inputs,
                               [&](const auto& input) { return broadcast(input.second); });
  }
  bool of_first_alone() { return slice_first(cut_.dim); }
  /// Along a batch dim, or by the rows of the first factor.
  bool product() {
    const Argument& other = node_.inputs.back().second;
    if (first_.size() < 2 || sizes_of(other).size() < 2 || is_last_dim()) return false;
    if (cut_.dim < std::ssize(result_) - 2) return element_wise();
    return other.as<ValueId>()->index != first().as<ValueId>()->index &&
           slice_first(std::ssize(first_) - 2);
  }
  /// A layer that treats each row of its input on its own, with whole weights.
  bool by_rows() {
    const Argument* input = node_.input(node_.target == "aten::linear" ? "input" : "indices");
    const Argument* bias = node_.input("bias");
    return !is_last_dim() && input != nullptr && (bias == nullptr || sizes_of(*bias).size() < 2) &&
           node_.input("scale_grad_by_freq") == nullptr && node_.input("sparse") == nullptr &&
           slice(*input, cut_);
  }
  bool product_and_bias() {
    if (is_last_dim() || node_.inputs.size() < 3) return false;
    if (cut_.dim < std::ssize(result_) - 2) return element_wise();
    return broadcast(first()) && slice(node_.inputs[1].second, cut_) &&
           !call.sliced.contains(node_.inputs[2].second.as<ValueId>()->index);
  }

  bool attention() {
    if (cut_.dim != std::ssize(result_) - 3 || cut_.parts.size() != 1) return false;
    return std::ranges::all_of(node_.inputs, [&](const auto& input) {
      const Sizes sizes = sizes_of(input.second);
      const bool is_grouped = (input.first == "key" || input.first == "value") &&
                              sizes.size() == result_.size() && sizes[cut_.dim] > 1;
      return is_grouped ? slice(input.second, {cut_.dim, {sizes[cut_.dim]}})
                        : broadcast(input.second);
    });
  }

  bool expand() { return resize("size", cut_.dim) && broadcast(first()); }
  bool reshape() {
    for (const char* name : {"size", "shape"}) {
      if (node_.input(name) != nullptr && !resize(name, cut_.dim)) return false;
    }
    if (node_.target == "aten::unflatten.int") resize("sizes", cut_.dim - dim_named("dim"));
    const auto found = cut_before_reshape(first_, result_, cut_, share_.of);
    return found && slice(first(), *found);
  }

  bool transpose() {
    const int64_t one = dim_named("dim0");
    const int64_t other = dim_named("dim1");
    return slice_first(cut_.dim == one || cut_.dim == other ? one + other - cut_.dim : cut_.dim);
  }
  bool permute() {
    const Sizes order = dims_named("dims");
    return order.size() == result_.size() && slice_first(order[cut_.dim]);
  }
  bool select() {
    return are_alike() && slice_first(cut_.dim + (cut_.dim >= dim_named("dim") ? 1 : 0));
  }
  bool along_another_dim() {
    return dim_named("dim") != cut_.dim && are_alike() && slice_first(cut_.dim);
  }
  /// A range of the cut dim, as of a fused query, key and value, becomes a part of the operand's
  /// cut.
  bool slice_of_dim() {
    if (first_.size() != result_.size()) return false;
    if (first_[cut_.dim] == result_[cut_.dim]) return slice_first(cut_.dim);
    const Argument* start = node_.input("start");
    if (start == nullptr || start->as<int64_t>() == nullptr || node_.input("step") != nullptr)
      return false;
    const int64_t begin = *start->as<int64_t>();
    call.window = {.begin = begin, .end = begin + result_[cut_.dim]};
    Cut around = cut_;
    around.parts.insert(around.parts.begin(), begin);
    around.parts.push_back(first_[cut_.dim] - call.window.end);
    std::erase(around.parts, 0);
    call.node.inputs = {{"self", first()},
                        {"dim", {cut_.dim}},
                        {"start", {share_.in(begin)}},
                        {"end", {share_.in(call.window.end)}}};
    return slice(first(), around);
  }
  bool type_as() {
    const Argument& other = node_.inputs.back().second;
    return slice_first(cut_.dim) && (sizes_of(other) != first_ || slice(other, cut_));
  }
  bool reduce() {
    const Sizes dims = dims_named("dim");
    return !dims.empty() && first_.size() == result_.size() &&
           std::ranges::count(dims, cut_.dim) == 0 && slice_first(cut_.dim);
  }
  bool normalise() {
    const auto dims = std::ssize(dims_named("normalized_shape"));
    return dims > 0 && cut_.dim + dims < std::ssize(result_) && slice_first(cut_.dim);
  }
  bool repeat_heads() {
    return first_.size() == result_.size() && node_.input("output_size") == nullptr &&
           cut_.parts.size() == 1 && slice(first(), {cut_.dim, {first_[cut_.dim]}});
  }

  /// Along the cut dim, as of a fused query, key and value, each result is a part of the operand's
  /// cut.
  bool split() {
    if (dim_named("dim") != cut_.dim) return along_another_dim();
    Cut joined{.dim = cut_.dim};
    Argument::List sizes;
    for (const Cut& result : results_) {
      if (result.dim != cut_.dim) return false;
      joined.parts.insert(joined.parts.end(), result.parts.begin(), result.parts.end());
      sizes.push_back({share_.in(c10::sum_integers(result.parts))});
    }
    call.node.target = "aten::split_with_sizes";
    call.node.inputs = {{"self", first()}, {"split_sizes", {sizes}}, {"dim", {cut_.dim}}};
    return slice(first(), joined);
  }

  bool join() {
    const auto* tensors = first().as<Argument::List>();
    const int64_t dim = dim_named("dim");
    const bool stacks = node_.target == "aten::stack";
    return tensors != nullptr && dim != cut_.dim &&
           std::ranges::all_of(*tensors, [&](const Argument& tensor) {
             return sizes_of(tensor).size() + (stacks ? 1 : 0) == result_.size() &&
                    slice(tensor, {cut_.dim - (stacks && cut_.dim > dim ? 1 : 0), cut_.parts});
           });
  }

  SplitCall call;

 private:
  [[nodiscard]] const Argument& first() const { return node_.inputs[0].second; }
  [[nodiscard]] Sizes sizes_of(const Argument& argument) const {
    return graph_.sizes_of(argument).value_or(Sizes());
  }
  [[nodiscard]] bool is_last_dim() const { return cut_.dim + 1 == std::ssize(result_); }
  [[nodiscard]] bool are_alike() const {
    return std::ranges::count(results_, cut_) == std::ssize(results_);
  }

  // A dim counts in the first operand, or in the result if that is a list. One that is left out is
  // 0.
  [[nodiscard]] int64_t wrapped(const Argument* dim) const {
    const int64_t given = dim != nullptr && dim->as<int64_t>() != nullptr ? *dim->as<int64_t>() : 0;
    return given < 0 ? given + std::ssize(first_.empty() ? result_ : first_) : given;
  }
  [[nodiscard]] int64_t dim_named(const char* name) const { return wrapped(node_.input(name)); }
  [[nodiscard]] Sizes dims_named(const char* name) const {
    Sizes dims;
    const Argument* given = node_.input(name);
    if (const auto* list = given != nullptr ? given->as<Argument::List>() : nullptr) {
      for (const Argument& dim : *list) dims.push_back(wrapped(&dim));
    }
    return dims;
  }

  bool slice(const Argument& operand, const Cut& cut) {
    const Sizes sizes = sizes_of(operand);
    const auto divides = [&](int64_t part) { return part > 0 && part % share_.of == 0; };
    if (cut.dim < 0 || cut.dim >= std::ssize(sizes) ||
        sizes[cut.dim] != c10::sum_integers(cut.parts) || !std::ranges::all_of(cut.parts, divides))
      return false;
    return call.sliced.try_emplace(operand.as<ValueId>()->index, cut).first->second == cut;
  }
  bool slice_first(int64_t dim) { return slice(first(), {dim, cut_.parts}); }

  bool broadcast(const Argument& operand) {
    const Sizes sizes = sizes_of(operand);
    const int64_t dim = cut_.dim + std::ssize(sizes) - std::ssize(result_);
    return dim < 0 || (dim < std::ssize(sizes) && sizes[dim] == 1) ||
           slice(operand, {dim, cut_.parts});
  }

  // Puts the slice's size into a list of sizes.
  bool resize(std::string_view name, int64_t index) {
    for (auto& [own, argument] : call.node.inputs) {
      auto* list = own == name ? std::get_if<Argument::List>(&argument.held) : nullptr;
      if (list == nullptr || index < 0 || index >= std::ssize(*list)) continue;
      (*list)[index] = {share_.in(result_[cut_.dim])};
      return true;
    }
    return false;
  }

  const Graph& graph_;
  const Node& node_;
  std::span<const Cut> results_;
  const Cut& cut_;
  Share share_;
  /// The sizes of the first result, and of the first operand.
  Sizes result_;
  Sizes first_;
};

using SplitRule = bool (SplitRules::*)();

SplitRule find_split_rule(const Node& node) {
  static const std::vector<std::pair<SplitRule, std::set<std::string_view>>> rules{
      {&SplitRules::of_first_alone,
       {"to.dtype", "to.dtype_layout", "to.device", "_to_copy", "contiguous", "clone", "alias",
        "detach", "dropout", "dropout_", "gelu", "silu", "silu_", "relu_", "leaky_relu", "softplus",
        "view_as_complex", "view_as_real"}},
      {&SplitRules::element_wise,
       {"masked_fill.Scalar", "masked_fill.Tensor", "where.self", "where.ScalarOther",
        "where.ScalarSelf"}},
      {&SplitRules::type_as, {"type_as"}},
      {&SplitRules::product, {"matmul", "bmm", "mm"}},
      {&SplitRules::by_rows, {"linear", "embedding"}},
      {&SplitRules::product_and_bias, {"addmm", "baddbmm"}},
      {&SplitRules::attention, {"scaled_dot_product_attention"}},
      {&SplitRules::expand, {"expand"}},
      {&SplitRules::reshape,
       {"view", "reshape", "_unsafe_view", "flatten.using_ints", "unflatten.int", "unsqueeze",
        "squeeze.dim"}},
      {&SplitRules::transpose, {"transpose.int"}},
      {&SplitRules::permute, {"permute"}},
      {&SplitRules::select, {"select.int", "unbind.int"}},
      {&SplitRules::slice_of_dim, {"slice.Tensor"}},
      {&SplitRules::along_another_dim, {"narrow", "softmax.int", "_softmax", "log_softmax.int"}},
      {&SplitRules::reduce,
       {"mean.dim", "sum.dim_IntList", "amax", "var.dim", "std.dim", "var.correction"}},
      {&SplitRules::normalise, {"layer_norm", "rms_norm"}},
      {&SplitRules::repeat_heads, {"repeat_interleave.self_int"}},
      {&SplitRules::split, {"split.Tensor", "split_with_sizes", "chunk"}},
      {&SplitRules::join, {"cat", "stack"}}};
  if (node.target == "accel::attention") return &SplitRules::attention;
  if (node.target == "accel::move_positions") return &SplitRules::along_another_dim;
  if (!node.target.starts_with("aten::")) return nullptr;
  for (const auto& [rule, names] : rules) {
    if (names.contains(std::string_view(node.target).substr(6))) return rule;
  }
  const auto handle = find_operator(node.target);
  return handle && handle->hasTag(at::Tag::pointwise) ? &SplitRules::element_wise : nullptr;
}

}  // namespace

std::optional<SplitCall> split_call(const Graph& graph, const Node& node,
                                    std::span<const Cut> results, Share share) {
  const SplitRule rule = find_split_rule(node);
  if (rule == nullptr || node.inputs.empty() || node.outputs.size() != 1) return std::nullopt;
  const auto* list = node.outputs[0].as<Argument::List>();
  const auto sizes = graph.sizes_of(list != nullptr ? list->at(0) : node.outputs[0]);
  if (!sizes) return std::nullopt;
  SplitRules rules(graph, node, results, share, *sizes,
                   graph.sizes_of(node.inputs[0].second).value_or(Sizes()));
  return (rules.*rule)() ? std::optional(std::move(rules.call)) : std::nullopt;
}

void adapt_to_slices(Node& node, const Aliases& aliases, int rank) {
  if (draws_numbers(node)) node.stream = mix_seed(node.stream, rank) | 1U;
  if (node.target == "aten::view" && !aliases.is_written(*node.outputs[0].as<ValueId>())) {
    node.target = "aten::reshape";
    node.inputs.at(1).first = "shape";
  }
}

bool reads_dynamic_size(const Graph& graph, const Node& node) {
  if (node.target != "aten::sym_size.int" || node.inputs.size() != 2) return false;
  const Sizes sizes = graph.sizes_of(node.inputs[0].second).value_or(Sizes());
  const auto* dim = node.inputs[1].second.as<int64_t>();
  return dim != nullptr && *dim >= 0 && *dim < std::ssize(sizes) && sizes[*dim] < 0;
}

}  // namespace accel::detail
