// The first pass over a pickle: it runs the opcodes, and only records which calls they ask for.
#pragma once

#include <deque>
#include <vector>

#include "formats/bytes.hpp"

namespace accel::detail {

/// A value on the pickle's stack. Nodes may be shared, and may form cycles.
struct PickleNode {
  enum class Kind : std::uint8_t {
    None,
    Bool,
    Integer,
    Float,
    Text,
    Tuple,
    List,
    Dict,
    Global,      ///< `text` is its name, and `callee` the text of its module.
    Call,        ///< `callee(*arguments)`. `items` were then added to the result.
    Persistent,  ///< `arguments` is its id.
    Other,
  };
  Kind kind = Kind::None;
  int64_t bits = 0;
  std::string_view text{};
  /// In a dict, keys and values alternate.
  std::vector<const PickleNode*> items{};
  const PickleNode* callee = nullptr;
  const PickleNode* arguments = nullptr;
  /// An object's attributes, or null.
  const PickleNode* state = nullptr;
};

/// Runs one pickle, leaves `bytes` after it, and returns its result, which is one of `nodes`. They
/// point into the bytes. Throws `Malformed`, also as soon as there are more than `most_values`.
const PickleNode& run_pickle(ByteReader& bytes, std::deque<PickleNode>& nodes, int64_t most_values);

}  // namespace accel::detail
