#include "formats/pickle_graph.hpp"

#include <charconv>

#include "formats/pickle.hpp"

namespace accel::detail {
namespace {

using enum Opcode;

class Machine {
  using Node = PickleNode;
  using Kind = Node::Kind;

 public:
  Machine(ByteReader& bytes, std::deque<Node>& nodes, size_t most_values)
      : bytes_(bytes), nodes_(nodes), most_values_(most_values) {}

  const Node& run() {
    while (true) {
      const auto opcode = static_cast<Opcode>(bytes_.number<uint8_t>());
      if (opcode == STOP) return *pop();
      execute(opcode);
    }
  }

 private:
  void require_room(size_t count) const {
    if (count < most_values_) return;
    throw Malformed("its pickle has too many values: the limit is {}", most_values_);
  }

  void push(Node node) {
    require_room(nodes_.size());
    stack_.push_back(&nodes_.emplace_back(std::move(node)));
  }

  void push_text(uint64_t length) { push({.kind = Kind::Text, .text = bytes_.take(length)}); }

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

  void extend(const std::vector<const Node*>& items) {
    top()->items.insert(top()->items.end(), items.begin(), items.end());
  }

  void push_long(std::string_view digits) {
    // A seed may need all 64 bits, and a ninth byte for its sign.
    if (digits.size() == 9 && digits.back() == 0) digits.remove_suffix(1);
    if (digits.size() > 8) return push({.kind = Kind::Other, .text = "int"});
    int64_t value = !digits.empty() && static_cast<int8_t>(digits.back()) < 0 ? -1 : 0;
    digits.copy(reinterpret_cast<char*>(&value), digits.size());
    push({Kind::Integer, value});
  }

  std::string_view take_line() {
    const auto line = bytes_.take(bytes_.rest().find('\n'));
    bytes_.take(1);
    return line;
  }

  // Python 2 wrote its 64-bit integers as text.
  void push_decimal(std::string_view digits) {
    int64_t value = 0;
    if (std::from_chars(digits.begin(), digits.end(), value).ec != std::errc())
      return push({.kind = Kind::Other, .text = "int"});
    push({Kind::Integer, value});
  }

  // The global's module and name are on the stack.
  void push_global() {
    constexpr size_t longest = 2000;
    const auto parts = pop(2);
    if (parts[0]->text.size() + parts[1]->text.size() > longest)
      throw Malformed("its pickle names a class with more than {} letters", longest);
    push({.kind = Kind::Global, .text = parts[1]->text, .callee = parts[0]});
  }

  // A reference makes no node, but the stack and the containers grow all the same.
  void push_again(Node* node) {
    require_room(references_++);
    stack_.push_back(node);
  }

  void remember(size_t key) {
    require_room(key);
    if (key >= memo_.size()) memo_.resize(key + 1);
    memo_[key] = top();
  }

  void recall(size_t key) {
    if (key >= memo_.size() || memo_[key] == nullptr)
      throw Malformed("its pickle refers to a value that it lacks");
    push_again(memo_[key]);
  }

  void execute(Opcode opcode) {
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
      case LONG4:
        return push_long(bytes_.take(bytes_.number<uint32_t>()));
      case INT:
        return push_decimal(take_line());
      case BINFLOAT:
        return push(
            {Kind::Float, static_cast<int64_t>(__builtin_bswap64(bytes_.number<uint64_t>()))});
      case SHORT_BINUNICODE:
      case SHORT_BINSTRING:
      case SHORT_BINBYTES:
        return push_text(bytes_.number<uint8_t>());
      case BINUNICODE:
      case BINSTRING:
      case BINBYTES:
        return push_text(bytes_.number<uint32_t>());
      case BYTEARRAY8:
        return push_text(bytes_.number<uint64_t>());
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
      case GLOBAL:
        push({.kind = Kind::Text, .text = take_line()});
        push({.kind = Kind::Text, .text = take_line()});
        return push_global();
      case STACK_GLOBAL:
        return push_global();
      case NEWOBJ_EX:
        pop();  // The keyword arguments.
        [[fallthrough]];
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
        return;
      case MARK:
        require_room(marks_.size());
        return marks_.push_back(stack_.size());
      case BUILD: {
        const Node* state = pop();
        top()->state = state;
        return;
      }
      case POP:
        pop();
        return;
      case POP_MARK:
        pop_marked();
        return;
      case DUP:
        return push_again(top());
      case BINPUT:
      case LONG_BINPUT:
        return remember(opcode == BINPUT ? bytes_.number<uint8_t>() : bytes_.number<uint32_t>());
      case MEMOIZE:
        return remember(memo_.size());
      case BINGET:
      case LONG_BINGET:
        return recall(opcode == BINGET ? bytes_.number<uint8_t>() : bytes_.number<uint32_t>());
      default:
        throw Malformed("its pickle has the opcode {:#x}", static_cast<int>(opcode));
    }
  }

  ByteReader& bytes_;
  std::deque<Node>& nodes_;
  size_t most_values_;
  size_t references_ = 0;
  std::vector<Node*> stack_;
  std::vector<size_t> marks_;
  std::vector<Node*> memo_;
};

}  // namespace

const PickleNode& run_pickle(ByteReader& bytes, std::deque<PickleNode>& nodes,
                             int64_t most_values) {
  return Machine(bytes, nodes, most_values).run();
}

}  // namespace accel::detail
