#include "graph/pattern.hpp"

namespace accel::detail {
namespace {

bool casts_to_float32(const Node& node) {
  const Argument* dtype = node.input("dtype");
  const auto* name = dtype != nullptr ? dtype->as<Enumerator>() : nullptr;
  return node.target == "aten::to.dtype" && node.inputs.size() == 2 && name != nullptr &&
         name->name == "float32";
}

// The operator that a node calls, or its twin that does not write, if nothing can see the write.
std::string_view pure_target(const PatternMatch& match, const Node& node) {
  if (node.target != "aten::add_.Tensor" && node.target != "aten::relu_") return node.target;
  const Argument* self = node.input("self");
  const auto* written = self != nullptr ? self->as<ValueId>() : nullptr;
  if (written == nullptr || match.flow.users[written->index].size() != 1) return node.target;
  const auto maker = match.flow.makers[written->index];
  if (!maker) return node.target;
  const Node& source = match.graph.nodes[*maker];
  const bool is_relu = node.target == "aten::relu_";
  const bool is_new = source.target == "aten::batch_norm" ||
                      (is_relu && pure_target(match, source) == "aten::add.Tensor");
  if (!is_new) return node.target;
  return is_relu ? "aten::relu" : "aten::add.Tensor";
}

}  // namespace

DataFlow::DataFlow(const Graph& graph) : makers(graph.values.size()), users(graph.values.size()) {
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    for (const auto& [name, argument] : graph.nodes[index].inputs)
      argument.for_each_value([&](ValueId value) { users[value.index].push_back(index); });
    for (const Argument& result : graph.nodes[index].outputs)
      result.for_each_value([&](ValueId value) { makers[value.index] = index; });
  }
  for (const Argument& output : graph.outputs)
    output.for_each_value([&](ValueId value) { users[value.index].push_back(graph.nodes.size()); });
}

Term Term::made_by(std::string_view target) const {
  Term found(*match_, nullptr);
  for (Term term = *this; const auto made = term.value(); term = term["self"]) {
    const auto maker = match_->flow.makers[made->index];
    if (!maker) break;
    term.call_ = &match_->graph.nodes[*maker];
    match_->nodes.insert(*maker);
    if (pure_target(*match_, *term.call_) == target &&
        (term.lacks("alpha") || term["alpha"].number() == 1))
      return term;
    if (!casts_to_float32(*term.call_)) break;
  }
  return found;
}

Term Term::operator[](const char* name) const {
  return {*match_, call_ != nullptr ? call_->input(name) : nullptr};
}

Term Term::item(size_t index, size_t of) const {
  const auto* list = argument_ != nullptr ? argument_->as<Argument::List>() : nullptr;
  return {*match_, list != nullptr && list->size() == of ? &(*list)[index] : nullptr};
}

bool Term::lacks(const char* name) const {
  return call_ != nullptr && call_->input(name) == nullptr;
}

std::optional<double> Term::number() const {
  if (argument_ == nullptr) return std::nullopt;
  if (const auto* real = argument_->as<double>()) return *real;
  if (const auto* whole = argument_->as<int64_t>()) return static_cast<double>(*whole);
  if (const auto* flag = argument_->as<bool>()) return *flag ? 1 : 0;
  return std::nullopt;
}

std::optional<ValueId> Term::value() const {
  const auto* value = argument_ != nullptr ? argument_->as<ValueId>() : nullptr;
  return value != nullptr ? std::optional(*value) : std::nullopt;
}

bool Term::is_same_value(const Term& other) const {
  const auto own = value();
  const auto theirs = other.value();
  return own && theirs && own->index == theirs->index;
}

}  // namespace accel::detail
