#include "trace/trace.hpp"

#include <algorithm>

#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

constexpr const char* uses_autograd = "uses a gradient hook or an autograd function of its own";

bool fits_a_node(const c10::IValue& value) {
  if (value.isList()) return std::ranges::all_of(value.toListRef(), fits_a_node);
  if (!value.isTensor()) {
    return value.isNone() || value.isScalar() || value.isString() || value.isDevice() ||
           value.isGenerator();
  }
  const at::Tensor& tensor = value.toTensor();
  return !tensor.defined() ||
         (tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized());
}

// An export leaves these out, and the passes count on that.
bool is_default(const c10::IValue& value, const c10::Argument& declared) {
  if (value.isTensor()) return !value.toTensor().defined() && declared.default_value().has_value();
  const auto& usual = declared.default_value();
  return usual && usual->tagKind() == value.tagKind() && *usual == value;
}

bool is_dtype(const c10::Argument& declared) {
  const c10::TypePtr& type = declared.real_type();
  const bool is_optional = type->kind() == c10::TypeKind::OptionalType;
  return (is_optional ? type->containedType(0) : type)->kind() == c10::TypeKind::ScalarTypeType;
}

// Puts a node into a function that takes a subgraph, some constants, and that graph's inputs.
Node inside_function(Node node, const Graph& graph, const char* function,
                     const std::vector<Argument>& constants) {
  Node outer{.target = function, .inputs = {{}}, .outputs = node.outputs};
  for (const Argument& constant : constants) outer.inputs.emplace_back("", constant);
  Graph inner;
  const auto copy_value = [&](ValueId& value) {
    inner.values.push_back(graph.values[value.index]);
    value = {inner.values.size() - 1};
  };
  for (auto& [name, argument] : node.inputs) {
    argument.change_values([&](ValueId& value) {
      outer.inputs.emplace_back("", Argument{value});
      copy_value(value);
      inner.inputs.push_back(value);
    });
  }
  for (Argument& result : node.outputs) result.change_values(copy_value);
  inner.outputs = node.outputs;
  inner.nodes.push_back(std::move(node));
  outer.inputs[0].second = {std::make_shared<const Graph>(std::move(inner))};
  return outer;
}

// Without the dims along which it is only expanded.
at::Tensor distinct_elements(at::Tensor tensor) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1 && !tensor.requires_grad())
      tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

}  // namespace

CallModes CallModes::current(c10::DeviceType device) {
  return {.has_gradients = at::GradMode::is_enabled(), .autocast = AutocastState::current(device)};
}

bool TraceBuilder::is_traced(const at::Tensor& tensor) const {
  return Placeholder::number_of(tensor, own_source_) || state_.contains(identity(tensor));
}

bool TraceBuilder::must_follow(const Operation& operation) const {
  bool must = false;
  for (size_t index = 0; index < operation.arguments().size(); ++index) {
    for_each_tensor(operation.arguments()[index], [&](const at::Tensor& tensor) {
      if (is_traced(tensor)) return;
      const void* storage = storage_identity(tensor);
      const auto is_it = [&](const auto& entry) { return entry.second == storage; };
      must = must || written_.contains(storage) ||
             (operation.writes(index) && std::ranges::any_of(storages_, is_it));
    });
  }
  return must;
}

std::optional<std::string> TraceBuilder::find_obstacle(const Operation& operation) const {
  bool has_node = !operation.handle().hasTag(at::Tag::inplace_view) &&
                  is_allowed(operation.handle(), /*trusted=*/{});
  bool writes_outside = must_follow(operation);
  bool is_in_autograd = false;
  for (size_t index = 0; index < operation.arguments().size(); ++index) {
    const c10::IValue& value = operation.arguments()[index];
    const c10::Argument& declared = operation.handle().schema().arguments()[index];
    const bool is_missing =
        declared.type()->kind() == c10::TypeKind::TensorType && !value.toTensor().defined();
    has_node = has_node && !is_missing && !declared.is_out() && fits_a_node(value);
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      const auto number = Placeholder::number_of(tensor, own_source_);
      is_in_autograd = is_in_autograd || (number && pending_[*number].placeholder.is_in_autograd());
      writes_outside = writes_outside || (operation.writes(index) && !is_traced(tensor));
    });
  }
  if (is_in_autograd) return uses_autograd;
  if (writes_outside)
    return fmt::format("writes by {} to a tensor that comes from no weight", operation.name());
  return has_node ? std::nullopt : std::optional(fmt::format("calls {}", operation.name()));
}

ValueId TraceBuilder::add_value(GraphValue value) {
  trace.graph.values.push_back(std::move(value));
  return {owners_.emplace_back(owners_.size())};
}

ValueId TraceBuilder::add_input(const c10::IValue& input, GraphValue value) {
  trace.signature += '<' + value.name;
  if (input.isTensor()) {
    value.sizes = input.toTensor().sizes().vec();
    append_form(trace.signature, TensorForm::of(input.toTensor()));
  }
  trace.inputs.push_back(input);
  return trace.graph.inputs.emplace_back(add_value(std::move(value)));
}

ValueId TraceBuilder::value_of(const at::Tensor& tensor) {
  if (const auto number = Placeholder::number_of(tensor, own_source_))
    return pending_[*number].value;
  if (const auto known = kept_.find(identity(tensor)); known != kept_.end()) return known->second;
  const auto name = state_.find(identity(tensor));
  const bool is_state = name != state_.end();
  if (!is_state && !tensor.requires_grad() && !is_intercepted(tensor)) return snapshot_of(tensor);
  const ValueId value =
      add_input(tensor, {.name = is_state ? name->second : "", .is_state = is_state});
  storages_[value.index] = storage_identity(tensor);
  return kept_[identity(tensor)] = value;
}

ValueId TraceBuilder::snapshot_of(const at::Tensor& tensor) {
  const WithoutInterceptors unseen;
  std::string key;
  append_number(key, storage_identity(tensor));
  append_number(key, tensor.storage_offset());
  append_form(key, TensorForm::of(tensor));
  const at::Tensor elements = distinct_elements(tensor);
  const int64_t now = tensor.is_inference() ? -1 : version(tensor);
  if (const auto known = snapshots_.find(key); known != snapshots_.end()) {
    // A write through a pointer leaves the version as it is.
    const Snapshot& old = known->second;
    if (!old.storage.expired() &&
        (tensor.is_cpu() ? old.copy.equal(elements) : now >= 0 && now == old.version))
      return old.value;
  }
  const at::Tensor copy = elements.clone();
  const ValueId value = add_input(copy.expand(tensor.sizes()), {});
  snapshots_.insert_or_assign(key,
                              Snapshot{tensor.storage().getWeakStorageImpl(), now, value, copy});
  return value;
}

Argument TraceBuilder::argument_of(const c10::IValue& value) {
  std::string& signature = trace.signature;
  if (value.isList()) {
    Argument::List items;
    signature += '[';
    for (const c10::IValue& item : value.toListRef()) items.push_back(argument_of(item));
    signature += ']';
    return {std::move(items)};
  }
  const auto noted = [&](char kind, auto number) {
    signature += kind;
    append_number(signature, number);
    return Argument{number};
  };
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return argument_of(tensor.item());
    return noted('v', value_of(tensor));
  }
  if (value.isGenerator()) return noted('v', add_input(value, {}));
  if (value.isBool()) return noted('b', value.toBool());
  if (value.isInt()) return noted('i', value.toInt());
  if (value.isDouble()) return noted('d', value.toDouble());
  if (value.isComplexDouble()) return noted('c', std::complex<double>(value.toComplexDouble()));
  if (value.isDevice()) {
    noted('p', static_cast<int64_t>(value.toDevice().type()));
    return {Enumerator{Enumerator::Kind::Device, value.toDevice().str()}};
  }
  signature += value.isString() ? '"' + value.toStringRef() + '"' : "n";
  return value.isString() ? Argument{value.toStringRef()} : Argument();
}

void TraceBuilder::note_write(const at::Tensor& tensor, bool brings_gradient) {
  const size_t owner = owners_[value_of(tensor).index];
  if (storages_.contains(owner)) written_.insert(storages_.at(owner));
  if (!brings_gradient || tensor.requires_grad()) return;
  for (Pending& other : pending_) {
    if (owners_[other.value.index] == owner) other.placeholder.require_grad();
  }
}

c10::IValue TraceBuilder::add_result(const ResultForm& result, const Operation& operation,
                                     Argument& place) {
  if (!result.form) return at::Tensor();
  const ValueId value = add_value({.sizes = at::IntArrayRef(result.form->sizes).vec()});
  place = {value};
  if (result.alias_of) {
    const at::Tensor& operand = operation.arguments()[*result.alias_of].toTensor();
    owners_[value.index] = owners_[value_of(operand).index];
    if (operation.writes(*result.alias_of)) {
      note_write(operand, result.form->requires_grad && at::GradMode::is_enabled());
      // Under NoGradGuard the result is the same tensor too, with its history.
      if (const auto number = Placeholder::number_of(operand, own_source_))
        pending_[*number].value = value;
      return operand;
    }
  }
  auto [placeholder, tensor] = Placeholder::make(*result.form, source_, pending_.size());
  pending_.push_back({std::move(placeholder), value});
  return tensor;
}

void TraceBuilder::add_node(Node node) {
  const CallModes now = CallModes::current(modes_.autocast.device);
  const AutocastState& autocast = now.autocast;
  if (autocast.enabled != modes_.autocast.enabled ||
      (autocast.enabled && autocast.dtype != modes_.autocast.dtype)) {
    const Enumerator dtype{Enumerator::Kind::Dtype, dtype_name(autocast.dtype)};
    trace.signature += autocast.enabled ? dtype.name : "no autocast";
    node = inside_function(std::move(node), trace.graph, "higher_order::wrap_with_autocast",
                           {{c10::DeviceTypeName(autocast.device, /*lower_case=*/true)},
                            {dtype},
                            {autocast.enabled},
                            {}});
  }
  if (now.has_gradients != modes_.has_gradients) {
    trace.signature += now.has_gradients ? "grad" : "no grad";
    node = inside_function(std::move(node), trace.graph, "higher_order::wrap_with_set_grad_enabled",
                           {{now.has_gradients}});
  }
  trace.graph.nodes.push_back(std::move(node));
}

std::optional<std::string> TraceBuilder::add(Operation& operation) {
  if (auto obstacle = find_obstacle(operation)) return obstacle;
  const ResultForms* forms = forms_.find(operation);
  if (forms == nullptr) return fmt::format("calls {}, which needs values", operation.name());

  const c10::FunctionSchema& schema = operation.handle().schema();
  const auto arguments = operation.arguments();
  Node node{.target = schema.name()};
  if (!schema.overload_name().empty()) node.target += '.' + schema.overload_name();
  trace.signature += node.target;
  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::Argument& declared = schema.arguments()[index];
    trace.signature += ',';
    if (is_default(arguments[index], declared)) continue;
    Argument argument = argument_of(arguments[index]);
    if (arguments[index].isInt() && is_dtype(declared))
      argument = {Enumerator{Enumerator::Kind::Dtype, dtype_name(arguments[index].toScalarType())}};
    node.inputs.emplace_back(declared.name(), std::move(argument));
    if (operation.writes(index))
      for_each_tensor(arguments[index], [&](const at::Tensor& one) { note_write(one, false); });
  }
  Values results;
  for (size_t index = 0; index < forms->size(); ++index) {
    Argument& place = node.outputs.emplace_back();
    if (schema.returns()[index].type()->kind() != c10::TypeKind::ListType) {
      results.push_back(add_result((*forms)[index][0], operation, place));
      continue;
    }
    Argument::List places;
    c10::List<at::Tensor> tensors;
    for (const ResultForm& item : (*forms)[index])
      tensors.push_back(add_result(item, operation, places.emplace_back()).toTensor());
    place = {std::move(places)};
    results.emplace_back(std::move(tensors));
  }
  add_node(std::move(node));
  operation.answer_all(results);
  return std::nullopt;
}

void TraceBuilder::end() {
  trace.signature += '>';
  for (size_t number = 0; number < pending_.size(); ++number) {
    if (!pending_[number].placeholder.is_held()) continue;
    outputs_.push_back(number);
    trace.graph.outputs.push_back({pending_[number].value});
    append_number(trace.signature, pending_[number].value);
  }
  snapshots_.clear();
}

void TraceBuilder::end_with(const at::Tensor& result) {
  trace.signature += '=';
  const auto has_hook = [](const Pending& own) { return own.placeholder.has_hook(); };
  const auto number = Placeholder::number_of(result, own_source_);
  if (std::ranges::any_of(pending_, has_hook) ||
      (number && pending_[*number].placeholder.is_in_autograd()))
    trace.interruption = uses_autograd;
  trace.graph.outputs = {argument_of(result)};
}

void TraceBuilder::fill(const Values& outputs) const {
  std::map<size_t, int> holders;
  for (const ValueId input : trace.graph.inputs) ++holders[input.index];
  for (const size_t number : outputs_) ++holders[owners_[pending_[number].value.index]];
  for (size_t index = 0; index < outputs_.size(); ++index) {
    const Pending& own = pending_[outputs_[index]];
    own.placeholder.fill(outputs.at(index).toTensor(), holders.at(owners_[own.value.index]) > 1);
  }
}

}  // namespace accel::detail
