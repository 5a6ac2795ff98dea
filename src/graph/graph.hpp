// A model as a list of operator calls. It is plain data without LibTorch, and a pass is a function
// from one graph to another.
#pragma once

#include <complex>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace accel::detail {

struct Graph;
struct Closure;

/// A tensor or a number that is known only at run time: an index in its graph's `values`.
struct ValueId {
  size_t index = 0;
};

/// A constant of PyTorch's, by its name in Python: "float32", "strided", "channels_last" or "cuda".
struct Enumerator {
  enum class Kind : std::uint8_t { Dtype, Layout, MemoryFormat, Device };
  Kind kind{};
  std::string name;
};

struct Argument {
  using List = std::vector<Argument>;
  using Subgraph = std::shared_ptr<const Graph>;

  /// Null if it holds something else.
  template <typename T>
  [[nodiscard]] const T* as() const {
    return std::get_if<T>(&held);
  }
  [[nodiscard]] bool is_none() const { return held.index() == 0; }

  /// Also those inside lists.
  void for_each_value(const std::function<void(ValueId)>& visit) const {
    if (const auto* value = as<ValueId>()) visit(*value);
    if (const auto* list = as<List>()) {
      for (const Argument& item : *list) item.for_each_value(visit);
    }
  }

  void change_values(const std::function<void(ValueId&)>& change) {
    if (auto* value = std::get_if<ValueId>(&held)) change(*value);
    if (auto* list = std::get_if<List>(&held)) {
      for (Argument& item : *list) item.change_values(change);
    }
  }

  std::variant<std::monostate, bool, int64_t, double, std::complex<double>, std::string, ValueId,
               Enumerator, List, Subgraph, std::shared_ptr<const Closure>>
      held{};
};

struct Node {
  /// An operator such as "aten::add.Tensor", or a function of Python's such as "_operator.mul".
  std::string target;
  /// An operator's are found by name, and may leave out defaults. A function's go by position.
  std::vector<std::pair<std::string, Argument>> inputs{};
  /// For each result: a value, a list of values, or none.
  std::vector<Argument> outputs{};
  /// The path of the innermost module that made the call, such as "layers.0.mlp".
  std::string module{};
  /// Unless 0, the call draws its random numbers from a stream of this number. Ranks that each have
  /// a slice of a tensor thus get different masks, and their generators stay equal.
  uint64_t stream = 0;

  /// Null if the node leaves it out.
  [[nodiscard]] const Argument* input(std::string_view name) const {
    for (const auto& [own, argument] : inputs) {
      if (own == name) return &argument;
    }
    return nullptr;
  }
};

struct GraphValue {
  std::string name{};
  /// Set for a tensor that the export describes. A dynamic size is negative, and the same number
  /// wherever it is the same formula.
  std::optional<std::vector<int64_t>> sizes{};
  /// Whether it is a parameter, a buffer or a constant.
  bool is_state = false;
};

/// Each value is an input, or the result of one node that comes before all its uses. A subgraph has
/// values of its own, and gets what it needs as inputs.
struct Graph {
  /// Nothing unless the argument is a tensor whose sizes are known.
  [[nodiscard]] std::optional<std::vector<int64_t>> sizes_of(const Argument& argument) const {
    const auto* value = argument.as<ValueId>();
    return value != nullptr ? values[value->index].sizes : std::nullopt;
  }

  std::vector<GraphValue> values;
  std::vector<ValueId> inputs;
  std::vector<Node> nodes;
  std::vector<Argument> outputs;
};

}  // namespace accel::detail
