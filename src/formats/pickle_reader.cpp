// The second pass over a pickle: it turns the graph that `run_pickle` returns into a `Datum`.
#include <array>

#include "base/text.hpp"
#include "formats/pickle.hpp"
#include "formats/pickle_graph.hpp"

namespace accel::detail {
namespace {

using Kind = PickleNode::Kind;

// Returns the node's name if it is a global of that Python module, and else "".
std::string_view name_in(std::string_view module, const PickleNode& node) {
  return node.kind == Kind::Global && node.callee->text == module ? node.text : "";
}

const PickleNode& item(const PickleNode& tuple, size_t index) {
  if (index >= tuple.items.size()) throw Malformed("its pickle has too few arguments for a call");
  return *tuple.items[index];
}

// Returns null for an unknown storage class.
const ElementType* type_of_storage(const PickleNode& storage_class) {
  constexpr std::string_view suffix = "Storage";
  const bool is_untyped = name_in("torch.storage", storage_class) == "UntypedStorage";
  std::string_view name = is_untyped ? "ByteStorage" : name_in("torch", storage_class);
  if (const auto* type = find_element_type(&ElementType::storage_class, name)) return type;
  if (!name.ends_with(suffix)) return nullptr;
  // LibTorch makes up classes, such as UInt16Storage, for the types that have none in Python.
  name.remove_suffix(suffix.size());
  return find_element_type(&ElementType::name,
                           name == "ComplexHalf" ? "complex32" : lower_case(name));
}

class TreeBuilder {
 public:
  TreeBuilder(int64_t pickle_bytes, const PickleOptions& options)
      : options_(options),
        most_values_(std::min(options.most_values, 65536 + (8 * pickle_bytes))),
        most_text_(file_limits::name_bytes + pickle_bytes) {}

  Datum build(const PickleNode& node, int depth) {
    require_depth(depth);
    switch (node.kind) {
      case Kind::None:
        return {};
      case Kind::Bool:
        return node.bits != 0;
      case Kind::Integer:
        return node.bits;
      case Kind::Float:
        return std::bit_cast<double>(node.bits);
      case Kind::Text:
        return copy_text(node.text);
      case Kind::Tuple:
        return Datum::tuple(build_all(node, depth));
      case Kind::List:
        return Datum::list(build_all(node, depth));
      case Kind::Dict:
        return add_pairs(Datum::dict(), node, depth);
      case Kind::Call:
        return build_call(node, depth + 1);
      default:
        return other(node);
    }
  }

 private:
  static void require_depth(int depth) {
    if (depth <= file_limits::pickle_depth) return;
    throw Malformed("its pickle is nested too deeply: the limit is {} levels",
                    file_limits::pickle_depth);
  }

  // A few bytes can refer to one node many times, and that node to another.
  void spend(size_t values) {
    values_ += static_cast<int64_t>(values);
    if (values_ <= most_values_) return;
    throw Malformed("its pickle expands to too many values: the limit for its size is {}",
                    most_values_);
  }

  std::string copy_text(std::string_view text) {
    text_ += std::ssize(text);
    if (text_ <= most_text_) return std::string(text);
    throw Malformed("its pickle expands to too much text: the limit for its size is {} bytes",
                    most_text_);
  }

  Datum other(const PickleNode& node) {
    if (node.kind != Kind::Global) return Datum::other(node.kind == Kind::Other ? "int" : "");
    return Datum::other(copy_text(node.callee->text) + '.' + copy_text(node.text));
  }

  std::vector<Datum> build_all(const PickleNode& node, int depth) {
    spend(node.items.size());
    std::vector<Datum> items;
    items.reserve(node.items.size());
    for (const PickleNode* inner : node.items) items.push_back(build(*inner, depth + 1));
    return items;
  }

  Datum add_pairs(Datum dict, const PickleNode& node, int depth) {
    if (node.items.size() % 2 != 0) throw Malformed("its pickle has a key without a value");
    spend(node.items.size());
    for (size_t index = 0; index < node.items.size(); index += 2)
      dict.add(build(*node.items[index], depth + 1), build(*node.items[index + 1], depth + 1));
    return dict;
  }

  Datum build_call(const PickleNode& call, int depth) {
    spend(1);
    const PickleNode& callee = *call.callee;
    const PickleNode& arguments = *call.arguments;
    const auto helper = name_in("torch._utils", callee);
    // These only add a class, a device or a TorchScript type to their first argument.
    if (helper.starts_with("_rebuild_parameter") ||
        helper == "_rebuild_device_tensor_from_cpu_tensor" || name_in("torch", callee) == "Size" ||
        name_in("torch.nn.parameter", callee) == "Parameter" ||
        name_in("torch.serialization", callee) == "_get_layout" ||
        !name_in("torch.jit._pickle", callee).empty()) {
      return build(item(arguments, 0), depth);
    }
    if (helper == "_rebuild_tensor" || helper == "_rebuild_tensor_v2" ||
        helper == "_rebuild_tensor_v3") {
      return build_tensor(arguments, helper.ends_with('3'), depth);
    }
    if (helper == "_rebuild_sparse_tensor") return build_sparse(arguments, depth);
    if (name_in("torch._tensor", callee) == "_rebuild_from_type_v2") {
      return build(
          {.kind = Kind::Call, .callee = &item(arguments, 0), .arguments = &item(arguments, 2)},
          depth);
    }
    Datum dict = Datum::dict();
    if (add_module(dict, call, "", depth)) return dict;
    const auto container = name_in("collections", callee);
    if (container != "OrderedDict" && container != "defaultdict") return other(callee);
    if (container == "OrderedDict" && !arguments.items.empty()) {  // Python 2 passed pairs.
      spend(item(arguments, 0).items.size());
      for (const PickleNode* pair : item(arguments, 0).items)
        dict = add_pairs(std::move(dict), *pair, depth);
    }
    return add_pairs(std::move(dict), call, depth);
  }

  // Adds the state dict of a TorchScript module. Returns false if the node is none.
  bool add_module(Datum& dict, const PickleNode& object, const std::string& prefix, int depth) {
    if (options_.classes == nullptr || object.kind != Kind::Call ||
        object.callee->kind != Kind::Global) {
      return false;
    }
    const auto* weights =
        options_.classes->weights_of(object.callee->callee->text, object.callee->text);
    if (weights == nullptr) return false;
    require_depth(depth);
    if (object.state == nullptr || object.state->kind != Kind::Dict) {
      throw Malformed(
          "its module '{}' saved itself with __getstate__, so only its code can read it",
          printable(prefix + std::string(object.callee->text)));
    }
    const auto& items = object.state->items;
    spend(items.size());
    for (size_t index = 0; index + 1 < items.size(); index += 2) {
      const std::string name = copy_text(prefix) + copy_text(items[index]->text);
      if (weights->contains(items[index]->text)) {
        dict.add(name, build(*items[index + 1], depth + 1));
      } else {
        add_module(dict, *items[index + 1], name + '.', depth + 1);
      }
    }
    return true;
  }

  Datum build_tensor(const PickleNode& arguments, bool names_type, int depth) {
    if (item(arguments, 0).kind != Kind::Persistent)
      throw Malformed("its pickle has a tensor without storage");
    const PickleNode& id = *item(arguments, 0).arguments;
    StorageReference storage{type_of_storage(item(id, 1)), build(item(id, 2), depth).text()};
    const auto* type =
        names_type ? find_element_type(&ElementType::name, name_in("torch", item(arguments, 6)))
                   : storage.type;
    // The last argument marks a tensor as negated or conjugated.
    const size_t marks = names_type ? 7 : 6;
    const bool is_marked = arguments.items.size() > marks && !item(arguments, marks).items.empty();
    if (storage.type == nullptr || type == nullptr || type->bits % 8 != 0 || is_marked) {
      return Datum::other("torch.Tensor of an unknown kind");
    }
    // Before PyTorch 1.0, a storage could be a view of another: its own key, offset and size.
    if (id.items.size() > 5 && item(id, 5).kind != Kind::None) {
      storage.view_offset = build(item(item(id, 5), 1), depth).integer();
      storage.view_size = build(item(item(id, 5), 2), depth).integer();
    }
    return options_.make_tensor({.storage = std::move(storage),
                                 .type = type,
                                 .offset = build(item(arguments, 1), depth).integer(),
                                 .shape = shape_of(build(item(arguments, 2), depth)),
                                 .strides = shape_of(build(item(arguments, 3), depth))});
  }

  // Python passes (layout, (indices..., values, shape, ...)), and LibTorch (the layout's number,
  // shape, requires_grad, indices..., values, ...).
  Datum build_sparse(const PickleNode& arguments, int depth) {
    constexpr auto names =
        std::to_array<std::string_view>({"torch.sparse_coo", "torch.sparse_csr", "torch.sparse_csc",
                                         "torch.sparse_bsr", "torch.sparse_bsc"});
    const Datum layout = build(item(arguments, 0), depth);
    const bool is_python = layout.kind() == Datum::Kind::Text;
    const int64_t number = is_python ? std::ranges::find(names, layout.text()) - names.begin()
                                     : std::max<int64_t>(layout.integer(), 0) - 1;
    if (number < 0 || number >= (is_python ? std::ssize(names) : 2))
      throw Malformed("its pickle has a sparse tensor of an unknown layout");
    SparseParts sparse{.layout = static_cast<SparseParts::Layout>(number)};
    const size_t count = sparse.layout == SparseParts::Layout::Coo ? 2 : 3;
    const PickleNode& data = is_python ? item(arguments, 1) : arguments;
    for (size_t index = 0; index < count; ++index) {
      const Datum part = build(item(data, (is_python ? 0 : 3) + index), depth);
      if (sparse.parts.emplace_back(part.stored())->sparse)
        throw Malformed("its pickle has a sparse tensor inside another");
    }
    const Shape shape = shape_of(build(item(data, is_python ? count : 1), depth));
    return std::make_shared<StoredTensor>(shape, std::move(sparse));
  }

  const PickleOptions& options_;
  int64_t most_values_;
  int64_t most_text_;
  int64_t values_ = 0;
  int64_t text_ = 0;
};

}  // namespace

Datum unpickle(ByteReader& bytes, const PickleOptions& options) {
  const int64_t before = std::ssize(bytes.rest());
  std::deque<PickleNode> nodes;
  const PickleNode& root = run_pickle(bytes, nodes, options.most_values);
  for (const PickleNode& node : nodes) {
    if (!options.on_storage || node.kind != Kind::Persistent) continue;
    const auto& id = node.arguments->items;
    if (id.size() > 2 && id[0]->text == "storage")
      options.on_storage(id[2]->text, type_of_storage(*id[1]));
  }
  return TreeBuilder(before - std::ssize(bytes.rest()), options).build(root, 0);
}

}  // namespace accel::detail
