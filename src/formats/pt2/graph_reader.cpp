#include "formats/pt2/graph_reader.hpp"

#include <limits>
#include <unordered_map>

#include "base/text.hpp"

namespace accel::detail {
namespace {

using Names = std::map<int64_t, const char*>;

std::string name_of_number(const Names& names, const Json& number, std::string_view kind) {
  const auto found = number.is_number_integer() ? names.find(number.get<int64_t>()) : names.end();
  if (found != names.end()) return found->second;
  throw Malformed("it has a {} that accel does not know: {}", kind, printable(number.dump()));
}

Enumerator read_enumerator(std::string_view kind, const Json& value) {
  using enum Enumerator::Kind;
  static const Names layouts{{1, "sparse_coo"}, {2, "sparse_csr"}, {3, "sparse_csc"},
                             {4, "sparse_bsr"}, {5, "sparse_bsc"}, {7, "strided"}};
  static const Names formats{{1, "contiguous_format"},
                             {2, "channels_last"},
                             {3, "channels_last_3d"},
                             {4, "preserve_format"}};
  if (kind == "scalar_type") return {Dtype, dtype_named_by(value)};
  if (kind == "layout") return {Layout, name_of_number(layouts, value, "layout")};
  if (kind == "device") return {Device, text_in(value, "type")};
  return {MemoryFormat, name_of_number(formats, value, "memory format")};
}

double read_real(const Json& number) {
  using Limits = std::numeric_limits<double>;
  if (number == "Infinity") return Limits::infinity();
  if (number == "-Infinity") return -Limits::infinity();
  return number == "NaN" ? Limits::quiet_NaN() : number.get<double>();
}

int64_t read_whole(const Json& number) {
  if (!number.is_number_integer()) throw Malformed("{} is no integer", printable(number.dump()));
  return number.get<int64_t>();
}

// "torch.ops.aten.add.Tensor" is "aten::add.Tensor" to the dispatcher.
std::string target_named(std::string_view name) {
  constexpr std::string_view prefix = "torch.ops.";
  constexpr std::string_view suffix = ".default";
  if (!name.starts_with(prefix)) return std::string(name);
  name.remove_prefix(prefix.size());
  if (name.ends_with(suffix)) name.remove_suffix(suffix.size());
  const size_t dot = name.find('.');
  return fmt::format("{}::{}", name.substr(0, dot), name.substr(dot + 1));
}

class GraphReader {
 public:
  explicit GraphReader(ModuleClasses& classes) : classes_(classes) {}

  Graph read(const Json& graph) {
    for (const Json& input : member(graph, "inputs", Json::value_t::array)) {
      const Argument argument = read_argument(input, Role::Result);
      const auto* value = argument.as<ValueId>();
      graph_.inputs.push_back(value != nullptr ? *value : add_value(""));
    }
    for (const Json& node : member(graph, "nodes", Json::value_t::array)) read_node(node);
    for (const Json& output : member(graph, "outputs", Json::value_t::array))
      graph_.outputs.push_back(read_argument(output, Role::Use));
    for (const auto& [name, meta] : member(graph, "tensor_values", Json::value_t::object).items()) {
      if (ids_.contains(name)) graph_.values[ids_.at(name).index].sizes = read_sizes(meta);
    }
    return std::move(graph_);
  }

 private:
  enum class Role : std::uint8_t { Use, Result };

  std::vector<int64_t> read_sizes(const Json& meta) {
    std::vector<int64_t> sizes;
    for (const Json& size : member(meta, "sizes", Json::value_t::array)) {
      sizes.push_back(size.contains("as_int")
                          ? count_in(size, "as_int")
                          : formulas_
                                .try_emplace(text_in(size.at("as_expr"), "expr_str"),
                                             -1 - std::ssize(formulas_))
                                .first->second);
    }
    return sizes;
  }

  ValueId add_value(const std::string& name) {
    graph_.values.push_back({.name = name});
    return ids_[name] = {graph_.values.size() - 1};
  }

  Argument value_named(const Json& text, Role role) {
    const auto name = text.get<std::string>();
    if (role == Role::Result) return {add_value(name)};
    const auto found = ids_.find(name);
    if (found == ids_.end())
      throw Malformed("its graph uses {} before it is made", printable(name));
    return {found->second};
  }

  Argument read_argument(const Json& choice, Role role) {
    const auto [tag, value] = chosen_in(choice);
    return read_as(tag.starts_with("as_") ? tag.substr(3) : tag, value, role);
  }

  Argument read_as(const std::string& kind, const Json& value, Role role) {
    static const std::map<std::string, std::string> matrices{
        {"nested_tensors", "tensors"}, {"int_lists", "ints"}, {"float_lists", "floats"}};
    if (kind == "none") return {};
    if (kind == "bool") return {value.get<bool>()};
    if (kind == "int") return {read_whole(value)};
    if (kind == "float") return {read_real(value)};
    if (kind == "string") return {value.get<std::string>()};
    if (kind == "name") return value_named(value, role);
    if (kind == "tensor") return value_named(value.at("name"), role);
    if (kind == "complex")
      return {std::complex(read_real(value.at("real")), read_real(value.at("imag")))};
    if (kind == "graph")
      return {std::make_shared<const Graph>(read_graph(value.at("graph"), classes_))};
    if (kind == "scalar_type" || kind == "layout" || kind == "memory_format" || kind == "device")
      return {read_enumerator(kind, value)};
    if (value.is_array() && kind.ends_with('s')) {
      const std::string each =
          matrices.contains(kind) ? matrices.at(kind) : kind.substr(0, kind.size() - 1);
      Argument::List list;
      for (const Json& item : value) list.push_back(read_as(each, item, role));
      return {std::move(list)};
    }
    if (kind.starts_with("sym_") || kind == "optional_tensor") return read_argument(value, role);
    throw Malformed("it has an argument of the kind '{}', which accel cannot run", printable(kind));
  }

  void read_node(const Json& json) {
    Node node{.target = target_named(text_in(json, "target"))};
    if (node.target == "aten::_assert_tensor_metadata") return;
    try {
      for (const Json& input : member(json, "inputs", Json::value_t::array))
        node.inputs.emplace_back(text_in(input, "name"), read_argument(input.at("arg"), Role::Use));
      for (const Json& output : member(json, "outputs", Json::value_t::array))
        node.outputs.push_back(read_argument(output, Role::Result));
    } catch (const Malformed& error) {
      throw Malformed("{}, in a call of {}", error.what(), printable(node.target));
    }
    // Each entry reads "KEY,PATH,CLASS", from the outermost module in.
    for (const std::string& entry : split(json.at("metadata").value("nn_module_stack", ""), ';')) {
      const auto fields = split(entry, ',');
      if (fields.size() != 3) continue;
      classes_.try_emplace(fields[1], fields[2].substr(fields[2].rfind('>') + 1));
      node.module = fields[1];
    }
    graph_.nodes.push_back(std::move(node));
  }

  ModuleClasses& classes_;
  Graph graph_;
  std::unordered_map<std::string, ValueId> ids_;
  std::unordered_map<std::string, int64_t> formulas_;
};

}  // namespace

Graph read_graph(const Json& graph, ModuleClasses& classes) {
  return GraphReader(classes).read(graph);
}

std::string dtype_named_by(const Json& number) {
  static const Names dtypes{{1, "uint8"},
                            {2, "int8"},
                            {3, "int16"},
                            {4, "int32"},
                            {5, "int64"},
                            {6, "float16"},
                            {7, "float32"},
                            {8, "float64"},
                            {9, "complex32"},
                            {10, "complex64"},
                            {11, "complex128"},
                            {12, "bool"},
                            {13, "bfloat16"},
                            {28, "uint16"},
                            {29, "float8_e4m3fn"},
                            {30, "float8_e5m2"},
                            {31, "float8_e4m3fnuz"},
                            {32, "float8_e5m2fnuz"},
                            {33, "float8_e8m0fnu"},
                            {34, "uint32"},
                            {35, "uint64"}};
  return name_of_number(dtypes, number, "dtype");
}

std::pair<std::string, const Json&> chosen_in(const Json& choice) {
  if (!choice.is_object() || choice.size() != 1)
    throw Malformed("{} is not a choice of one kind", printable(choice.dump()));
  return {choice.begin().key(), choice.begin().value()};
}

}  // namespace accel::detail
