// Reading has two passes. The first runs the opcodes, and only records which calls they ask for.
// The second turns that graph, which may share nodes or have cycles, into a tree.
#include <deque>
#include <unordered_map>

#include "checkpoint/formats/pickle.hpp"

namespace accel::detail {
namespace {

using enum Opcode;

struct Node {
  enum class Kind : std::uint8_t {
    None,
    Bool,
    Integer,
    Float,
    Text,
    Tuple,
    List,
    Dict,
    Global,      // `text` is its module and name, each with a line end.
    Call,        // Of `callee`, with `arguments`. `items` were then set on the result.
    Persistent,  // `arguments` is its id.
    Other,
  };
  Kind kind = Kind::None;
  int64_t bits = 0;
  std::string_view text{};
  std::vector<const Node*> items{};
  const Node* callee = nullptr;
  const Node* arguments = nullptr;
};
using Kind = Node::Kind;

class Machine {
 public:
  explicit Machine(ByteReader& bytes) : bytes_(bytes) {}

  const Node& run() {
    while (true) {
      const auto opcode = static_cast<Opcode>(bytes_.number<uint8_t>());
      if (opcode == STOP) return *pop();
      if (!run_literal(opcode) && !run_container(opcode) && !run_other(opcode)) {
        throw Malformed("its pickle has the opcode {:#x}", static_cast<int>(opcode));
      }
    }
  }

 private:
  bool push(Node node) {
    constexpr size_t most_nodes = 20'000'000;
    if (nodes_.size() == most_nodes) throw Malformed("its pickle holds too many values");
    stack_.push_back(&nodes_.emplace_back(std::move(node)));
    return true;
  }

  [[nodiscard]] Node* top() const {
    if (stack_.size() <= (marks_.empty() ? 0 : marks_.back())) {
      throw Malformed("its pickle reads from an empty stack");
    }
    return stack_.back();
  }

  Node* pop() {
    Node* node = top();
    stack_.pop_back();
    return node;
  }

  std::vector<const Node*> pop(size_t count) {
    std::vector<const Node*> items(count);
    while (count-- > 0) items[count] = pop();
    return items;
  }

  std::vector<const Node*> pop_marked() {
    if (marks_.empty()) throw Malformed("its pickle lacks a mark");
    auto items = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  bool extend(const std::vector<const Node*>& items) {
    top()->items.insert(top()->items.end(), items.begin(), items.end());
    return true;
  }

  bool push_long(std::string_view digits) {
    // A seed may need all 64 bits, and a ninth byte for its sign.
    if (digits.size() == 9 && digits.back() == 0) digits.remove_suffix(1);
    if (digits.size() > 8) return push({.kind = Kind::Other, .text = "int"});
    int64_t value = !digits.empty() && static_cast<int8_t>(digits.back()) < 0 ? -1 : 0;
    digits.copy(reinterpret_cast<char*>(&value), digits.size());
    return push({Kind::Integer, value});
  }

  bool run_literal(Opcode opcode) {
    switch (opcode) {
      case NONE:
        return push({});
      case NEWTRUE:
      case NEWFALSE:
        return push({Kind::Bool, opcode == NEWTRUE ? 1 : 0});
      case BININT1:
        return push({Kind::Integer, bytes_.number<uint8_t>()});
      case BININT2:
        return push({Kind::Integer, bytes_.number<uint16_t>()});
      case BININT:
        return push({Kind::Integer, bytes_.number<int32_t>()});
      case LONG1:
        return push_long(bytes_.take(bytes_.number<uint8_t>()));
      case BINFLOAT:
        return push(
            {Kind::Float, static_cast<int64_t>(__builtin_bswap64(bytes_.number<uint64_t>()))});
      case SHORT_BINUNICODE:
      case SHORT_BINSTRING:
      case SHORT_BINBYTES:
        return push({.kind = Kind::Text, .text = bytes_.take(bytes_.number<uint8_t>())});
      case BINUNICODE:
      case BINSTRING:
      case BINBYTES:
        return push({.kind = Kind::Text, .text = bytes_.take(bytes_.number<uint32_t>())});
      default:
        return false;
    }
  }

  bool run_container(Opcode opcode) {
    switch (opcode) {
      case EMPTY_TUPLE:
        return push({Kind::Tuple});
      case EMPTY_LIST:
      case EMPTY_SET:
        return push({Kind::List});
      case EMPTY_DICT:
        return push({Kind::Dict});
      case TUPLE1:
      case TUPLE2:
      case TUPLE3:
        return push({.kind = Kind::Tuple,
                     .items = pop(1 + static_cast<size_t>(opcode) - static_cast<size_t>(TUPLE1))});
      case TUPLE:
      case FROZENSET:
        return push({.kind = Kind::Tuple, .items = pop_marked()});
      case APPEND:
        return extend(pop(1));
      case SETITEM:
        return extend(pop(2));
      case APPENDS:
      case SETITEMS:
      case ADDITEMS:
        return extend(pop_marked());
      default:
        return false;
    }
  }

  bool push_global() {
    const size_t end = bytes_.rest().find('\n', bytes_.rest().find('\n') + 1);
    const auto text = bytes_.take(end == std::string_view::npos ? end : end + 1);
    return push({.kind = Kind::Global, .text = text});
  }

  bool push_stack_global() {
    constexpr size_t longest = 200;
    const auto parts = pop(2);
    return push(
        {.kind = Kind::Global,
         .text = names_.emplace_back(fmt::format("{}\n{}\n", parts[0]->text.substr(0, longest),
                                                 parts[1]->text.substr(0, longest)))});
  }

  void recall(uint32_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) throw Malformed("its pickle refers to a value that it lacks");
    stack_.push_back(found->second);
  }

  bool run_other(Opcode opcode) {
    switch (opcode) {
      case GLOBAL:
        return push_global();
      case STACK_GLOBAL:
        return push_stack_global();
      case REDUCE:
      case NEWOBJ: {
        const auto parts = pop(2);
        return push({.kind = Kind::Call, .callee = parts[0], .arguments = parts[1]});
      }
      case BINPERSID:
        return push({.kind = Kind::Persistent, .arguments = pop()});
      case PROTO:
      case FRAME:
        bytes_.take(opcode == PROTO ? 1 : 8);
        break;
      case MARK:
        marks_.push_back(stack_.size());
        break;
      case BUILD:  // An object's attributes, such as a state dict's _metadata.
      case POP:
        pop();
        break;
      case POP_MARK:
        pop_marked();
        break;
      case DUP:
        stack_.push_back(top());
        break;
      case BINPUT:
      case LONG_BINPUT:
        memo_[opcode == BINPUT ? bytes_.number<uint8_t>() : bytes_.number<uint32_t>()] = top();
        break;
      case MEMOIZE:
        memo_.emplace(memo_.size(), top());
        break;
      case BINGET:
      case LONG_BINGET:
        recall(opcode == BINGET ? bytes_.number<uint8_t>() : bytes_.number<uint32_t>());
        break;
      default:
        return false;
    }
    return true;
  }

  ByteReader& bytes_;
  std::deque<Node> nodes_;
  std::deque<std::string> names_;
  std::vector<Node*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<uint32_t, Node*> memo_;
};

// The name of a global in that module, or nothing.
std::string_view name_in(std::string_view module, const Node& node) {
  const size_t end = node.text.find('\n');
  if (node.kind != Kind::Global || node.text.substr(0, end) != module) return {};
  return node.text.substr(end + 1, node.text.size() - end - 2);
}

const Node& item(const Node& tuple, size_t index) {
  if (index >= tuple.items.size()) throw Malformed("its pickle has too few arguments for a call");
  return *tuple.items[index];
}

class TreeBuilder {
 public:
  TreeBuilder(size_t pickle_bytes, const std::function<Datum(const PickledTensor&)>& make_tensor)
      : budget_(4096 + (8 * pickle_bytes)), make_tensor_(make_tensor) {}

  Datum build(const Node& node, int depth) {
    constexpr int deepest = 64;
    if (depth > deepest) throw Malformed("its pickle is nested too deeply");
    spend(1 + (node.text.size() / 16));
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
        return std::string(node.text);
      case Kind::Tuple:
        return Datum::tuple(build_all(node, depth));
      case Kind::List:
        return Datum::list(build_all(node, depth));
      case Kind::Dict:
        return build_dict(build_all(node, depth));
      case Kind::Call:
        return build_call(*node.callee, *node.arguments, node, depth + 1);
      default:
        return other(node);
    }
  }

 private:
  // A few bytes can refer to one node many times, and that node to another.
  void spend(size_t cost) {
    if (cost > budget_) throw Malformed("its pickle expands to too many values");
    budget_ -= cost;
  }

  static Datum other(const Node& node) {
    std::string name(node.text.substr(0, std::min<size_t>(node.text.rfind('\n'), 100)));
    std::ranges::replace(name, '\n', '.');
    return Datum::other(name);
  }

  std::vector<Datum> build_all(const Node& node, int depth) {
    std::vector<Datum> items;
    items.reserve(node.items.size());
    for (const Node* inner : node.items) items.push_back(build(*inner, depth + 1));
    return items;
  }

  static Datum build_dict(std::vector<Datum> items) {
    if (items.size() % 2 != 0) throw Malformed("its pickle has a key without a value");
    Datum dict = Datum::dict();
    for (size_t index = 0; index < items.size(); index += 2) {
      dict.add(std::move(items[index]), std::move(items[index + 1]));
    }
    return dict;
  }

  Datum build_call(const Node& callee, const Node& arguments, const Node& call, int depth) {
    const auto helper = name_in("torch._utils", callee);
    if (helper.starts_with("_rebuild_parameter")) return build(item(arguments, 0), depth);
    if (helper == "_rebuild_tensor" || helper == "_rebuild_tensor_v2" ||
        helper == "_rebuild_tensor_v3") {
      return build_tensor(arguments, helper.ends_with('3'), depth);
    }
    if (name_in("torch._tensor", callee) == "_rebuild_from_type_v2") {
      return build(
          {.kind = Kind::Call, .callee = &item(arguments, 0), .arguments = &item(arguments, 2)},
          depth);
    }
    const auto container = name_in("collections", callee);
    if (container != "OrderedDict" && container != "defaultdict") return other(callee);
    std::vector<Datum> items;
    if (container == "OrderedDict" && !arguments.items.empty()) {  // Python 2 passed pairs.
      const Datum pairs = build(item(arguments, 0), depth);
      for (const Datum& pair : pairs.items()) {
        items.insert(items.end(), pair.items().begin(), pair.items().end());
      }
    }
    std::ranges::move(build_all(call, depth), std::back_inserter(items));
    return build_dict(std::move(items));
  }

  Datum build_tensor(const Node& arguments, bool names_type, int depth) {
    const Node& storage = item(arguments, 0);
    if (storage.kind != Kind::Persistent)
      throw Malformed("its pickle has a tensor without storage");
    const Node& storage_class = item(*storage.arguments, 1);
    const bool is_untyped = name_in("torch.storage", storage_class) == "UntypedStorage";
    const auto* storage_type = find_element_type(
        &ElementType::storage_class, is_untyped ? "ByteStorage" : name_in("torch", storage_class));
    const auto* type =
        names_type ? find_element_type(&ElementType::name, name_in("torch", item(arguments, 6)))
                   : storage_type;
    // The last argument marks a tensor as negated or conjugated.
    const size_t marks = names_type ? 7 : 6;
    const bool is_marked = arguments.items.size() > marks && !item(arguments, marks).items.empty();
    if (storage_type == nullptr || type == nullptr || type->bits % 8 != 0 || is_marked) {
      return Datum::other("torch.Tensor of an unknown kind");
    }
    return make_tensor_(
        {.storage = {storage_type, build(item(*storage.arguments, 2), depth).text()},
         .type = type,
         .offset = build(item(arguments, 1), depth).integer(),
         .shape = shape_of(build(item(arguments, 2), depth)),
         .strides = shape_of(build(item(arguments, 3), depth))});
  }

  size_t budget_;
  const std::function<Datum(const PickledTensor&)>& make_tensor_;
};

}  // namespace

Datum unpickle(ByteReader& bytes, const std::function<Datum(const PickledTensor&)>& make_tensor) {
  const size_t before = bytes.rest().size();
  Machine machine(bytes);
  const Node& root = machine.run();
  return TreeBuilder(before - bytes.rest().size(), make_tensor).build(root, 0);
}

}  // namespace accel::detail
