// A graph that grows by one recorded operator at a time.
#pragma once

#include <map>
#include <set>

#include "graph/interpreter.hpp"
#include "torch_internals/autocast.hpp"
#include "trace/result_forms.hpp"

namespace accel::detail {

/// The names of a model's parameters and floating buffers, by their identity.
using StateNames = std::unordered_map<void*, std::string>;

struct Trace {
  /// Its sizes are fixed, and its nodes have no modules. A value that is state has its name.
  Graph graph{};
  Values inputs{};
  /// Equal for equal graphs, in any process.
  std::string signature{};
  /// The nodes of each `checkpoint()` region, from the first to after the last.
  std::vector<std::pair<size_t, size_t>> regions{};
  /// What has made the graph end before `forward` did, as in "calls aten::item".
  std::optional<std::string> interruption{};
};

/// The modes in which operators run.
struct CallModes {
  static CallModes current(c10::DeviceType device);

  bool has_gradients;
  AutocastState autocast;
};

class TraceBuilder {
 public:
  /// `modes` are those in which the graph will run.
  TraceBuilder(const StateNames& state, ResultFormCache& forms, CallModes modes,
               const std::shared_ptr<ValueSource>& source)
      : state_(state), forms_(forms), modes_(modes), source_(source), own_source_(*source) {}

  /// Whether the tensor is state, or waits for the graph.
  [[nodiscard]] bool is_traced(const at::Tensor& tensor) const;
  /// Whether the operation, on tensors that have their values, must come after the graph.
  [[nodiscard]] bool must_follow(const Operation& operation) const;
  /// Adds a node, and answers with placeholders. For an operation that needs values now, it changes
  /// nothing and returns an interruption.
  std::optional<std::string> add(Operation& operation);

  /// Makes the placeholders that are still held the graph's outputs.
  void end();
  /// Makes one tensor the graph's output. Notes an interruption if the graph misses something.
  void end_with(const at::Tensor& result);
  /// Gives the placeholders the outputs of the graph that `end` has made.
  void fill(const Values& outputs) const;

  Trace trace;

 private:
  struct Pending {
    Placeholder placeholder;
    ValueId value;
  };
  /// A copy of a tensor that the program could change or free before the graph runs.
  struct Snapshot {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t version;
    ValueId value;
    at::Tensor copy;
  };

  [[nodiscard]] std::optional<std::string> find_obstacle(const Operation& operation) const;
  ValueId add_value(GraphValue value);
  ValueId add_input(const c10::IValue& input, GraphValue value);
  ValueId value_of(const at::Tensor& tensor);
  ValueId snapshot_of(const at::Tensor& tensor);
  Argument argument_of(const c10::IValue& value);
  c10::IValue add_result(const ResultForm& result, const Operation& operation, Argument& place);
  void note_write(const at::Tensor& tensor, bool brings_gradient);
  void add_node(Node node);

  const StateNames& state_;
  ResultFormCache& forms_;
  CallModes modes_;
  std::weak_ptr<ValueSource> source_;
  const ValueSource& own_source_;
  std::vector<Pending> pending_;
  std::vector<size_t> outputs_;
  /// For each value, the first in its memory.
  std::vector<size_t> owners_;
  /// The inputs that are not copied: by identity, their storages by value, and those written to.
  std::unordered_map<void*, ValueId> kept_;
  std::map<size_t, const void*> storages_;
  std::set<const void*> written_;
  std::unordered_map<std::string, Snapshot> snapshots_;
};

}  // namespace accel::detail
