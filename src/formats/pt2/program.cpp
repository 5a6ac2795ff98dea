#include "formats/pt2/program.hpp"

#include <limits>

#include "base/text.hpp"

namespace accel::detail {
namespace {

// A later minor version only adds to the schema, and a use of what it adds is refused by name.
constexpr int64_t schema_major = 8;

using InputKind = ProgramInput::Kind;

Expression read_size(const Json& size) {
  if (size.contains("as_int")) return {.head = SizeValue(count_in(size, "as_int"))};
  const std::string text = text_in(size.at("as_expr"), "expr_str");
  auto formula = Expression::parse(text);
  if (!formula)
    throw Malformed("an input has the size {}, which accel cannot check", printable(text));
  return std::move(*formula);
}

ProgramInput read_user_input(const Json& argument, const Json& graph) {
  const auto [kind, value] = chosen_in(argument);
  if (kind == "as_sym_int" && value.contains("as_name"))
    return {.kind = InputKind::UserInteger, .name = text_in(value, "as_name")};
  if (kind != "as_tensor") return {.kind = InputKind::Unused};
  ProgramInput input{.kind = InputKind::UserTensor, .name = text_in(value, "name")};
  const Json& meta = graph.at("tensor_values").at(input.name);
  input.dtype = dtype_named_by(meta.at("dtype"));
  for (const Json& size : member(meta, "sizes", Json::value_t::array))
    input.sizes.push_back(read_size(size));
  return input;
}

ProgramInput read_input(const Json& spec, const Json& graph) {
  const auto [kind, value] = chosen_in(spec);
  if (kind == "user_input") return read_user_input(value.at("arg"), graph);
  if (kind == "constant_input") return {.kind = InputKind::Unused};
  if (kind == "parameter")
    return {.kind = InputKind::Parameter, .name = text_in(value, "parameter_name")};
  if (kind == "tensor_constant")
    return {.kind = InputKind::Constant, .name = text_in(value, "tensor_constant_name")};
  if (kind == "buffer") {
    return {
        .kind = value.at("persistent").get<bool>() ? InputKind::Buffer : InputKind::UnsavedBuffer,
        .name = text_in(value, "buffer_name")};
  }
  throw Malformed("it has an input of the kind '{}', which accel cannot run", printable(kind));
}

void read_inputs(ExportedProgram& program, const Json& signature, const Json& graph) {
  for (const Json& spec : member(signature, "input_specs", Json::value_t::array)) {
    const ProgramInput& input = program.inputs.emplace_back(read_input(spec, graph));
    const bool is_stored = input.kind <= InputKind::Constant;
    if (is_stored && !program.weights.contains(input.name) &&
        !program.constants.contains(input.name))
      throw Malformed("it has no values for {}", printable(input.name));
  }
  if (program.inputs.size() != program.graph.inputs.size())
    throw Malformed("its signature does not list its graph's inputs");
  for (const Json& meta : graph.at("tensor_values")) {
    const std::string device = text_in(meta.at("device"), "type");
    if (device != "cpu") program.device = device;
  }
}

// After `run_decompositions()` a graph returns its buffers' new values, and writes to none.
void read_outputs(ExportedProgram& program, const Json& signature) {
  Graph& graph = program.graph;
  const auto results = std::exchange(graph.outputs, {});
  const Json& specs = member(signature, "output_specs", Json::value_t::array);
  if (specs.size() != results.size())
    throw Malformed("its signature does not list its graph's outputs");
  std::map<std::string_view, ValueId> inputs;
  for (size_t index = 0; index < graph.inputs.size(); ++index)
    inputs[program.inputs[index].name] = graph.inputs[index];
  for (size_t index = 0; index < results.size(); ++index) {
    const auto [kind, value] = chosen_in(specs[index]);
    if (kind == "user_output" || kind == "loss_output") {
      graph.outputs.push_back(results[index]);
      continue;
    }
    constexpr std::string_view suffix = "_mutation";
    if (!kind.ends_with(suffix))
      throw Malformed("it has an output of the kind '{}', which accel cannot run", printable(kind));
    const std::string key = kind.substr(0, kind.size() - suffix.size()) + "_name";
    const auto target = inputs.find(text_in(value, key.c_str()));
    if (target == inputs.end()) throw Malformed("it updates a tensor that is none of its inputs");
    const Argument detached{ValueId{graph.values.size()}};
    graph.values.emplace_back();
    graph.nodes.push_back(
        {.target = "aten::detach", .inputs = {{"self", results[index]}}, .outputs = {detached}});
    graph.nodes.push_back({.target = "aten::copy_",
                           .inputs = {{"self", {target->second}}, {"src", detached}},
                           .outputs = {{}}});
  }
}

void read_assumptions(ExportedProgram& program, const Json& json) {
  using Limits = std::numeric_limits<int64_t>;
  for (const auto& [symbol, range] :
       member(json, "range_constraints", Json::value_t::object).items()) {
    const auto bound = [&](const char* key, int64_t otherwise) {
      return range.at(key).is_number_integer() ? range.at(key).get<int64_t>() : otherwise;
    };
    program.ranges[symbol] = {bound("min_val", 0), bound("max_val", Limits::max())};
  }
  program.guards = json.value("guards_code", std::vector<std::string>());
}

ExportedProgram parse_program(const std::shared_ptr<const InputFile>& file) try {
  ExportedProgram program;
  program.archive = std::make_shared<const Pt2Archive>(file);
  program.archive->verify();
  const Json json = program.archive->program();
  if (const int64_t major = count_in(json.at("schema_version"), "major"); major != schema_major) {
    throw Malformed(
        "it has version {} of the schema, from PyTorch {}, and accel reads version {}. {}", major,
        printable(json.value("torch_version", "?")), schema_major,
        major > schema_major ? "Upgrade accel, or export with the PyTorch that it uses"
                             : "Export it with a newer PyTorch");
  }
  program.weights = program.archive->tensors("weights");
  program.constants = program.archive->tensors("constants");
  const Json& module = json.at("graph_module");
  program.graph = read_graph(module.at("graph"), program.classes);
  read_inputs(program, module.at("signature"), module.at("graph"));
  read_outputs(program, module.at("signature"));
  read_assumptions(program, json);
  return program;
} catch (const Json::exception& error) {
  throw Malformed("it does not follow the schema of exported programs: {}",
                  printable(error.what()));
}

}  // namespace

ExportedProgram read_exported_program(const std::shared_ptr<const InputFile>& file) {
  return reading(file->path(), [&] { return parse_program(file); });
}

}  // namespace accel::detail
