// A YAML or JSON file as a tree of text, with line numbers.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace accel::detail {

struct DocumentNode {
  enum class Kind : std::uint8_t { Null, Scalar, List, Map };

  Kind kind = Kind::Null;
  /// The node's key, if its parent is a map. Two children may have the same key.
  std::string key{};
  int line = 0;
  std::string text{};
  std::vector<DocumentNode> children{};
};

/// The map at the top of the file, with aliases and merge keys expanded. Throws if there is none,
/// or if it is too large or too deep.
DocumentNode read_document(const std::filesystem::path& path);
/// Likewise for a text, which messages call `name`. An empty one gives a node of the kind `Null`.
DocumentNode parse_document(std::string_view bytes, const std::string& name);

}  // namespace accel::detail
