#include "config/reading/document.hpp"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <set>
#include <sstream>

#include "base/report.hpp"
#include "base/text.hpp"
#include "config/reading/text_file.hpp"

namespace accel::detail {
namespace {

using Kind = DocumentNode::Kind;

constexpr size_t most_depth = 32;
// The memory for the tree and for the copies that its anchors hold. Any real file needs far less.
constexpr size_t most_bytes = size_t{16} << 20;

size_t bytes_of(const DocumentNode& node) {
  size_t bytes = sizeof node + node.key.size() + node.text.size();
  for (const DocumentNode& child : node.children) bytes += bytes_of(child);
  return bytes;
}

size_t depth_of(const DocumentNode& node) {
  size_t depth = 0;
  for (const DocumentNode& child : node.children) depth = std::max(depth, depth_of(child));
  return node.kind == Kind::List || node.kind == Kind::Map ? depth + 1 : 0;
}

// yaml-cpp's own tree has no limits, and accepts aliases that contain themselves.
class TreeBuilder final : public YAML::EventHandler {
 public:
  explicit TreeBuilder(std::string file) : file_(std::move(file)) {}
  DocumentNode take_root() { return std::exchange(root_, {}); }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add(make(Kind::Null, mark), anchor);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& value) override {
    add(make(Kind::Scalar, mark, value), anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    line_ = mark.line + 1;
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) refuse("an alias stands inside the value that it names");
    require_depth(depth_of(found->second));
    spend(bytes_of(found->second));
    add(found->second, YAML::NullAnchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(make(Kind::List, mark), anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(make(Kind::Map, mark), anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    DocumentNode node;
    YAML::anchor_t anchor = YAML::NullAnchor;
    std::optional<DocumentNode> key{};
    std::vector<DocumentNode> merged{};
  };

  [[noreturn]] void refuse(std::string_view problem) const {
    fail("{}:{}: {}", file_, line_, problem);
  }

  void spend(size_t bytes) {
    spent_ += bytes;
    if (spent_ > most_bytes) refuse("the file holds too many values, once aliases are expanded");
  }

  void require_depth(size_t more) const {
    if (open_.size() + more <= most_depth) return;
    refuse(fmt::format("values are nested more than {} deep", most_depth));
  }

  DocumentNode make(Kind kind, const YAML::Mark& mark, const std::string& text = {}) {
    line_ = mark.line + 1;
    spend(sizeof(DocumentNode) + text.size());
    return {.kind = kind, .line = line_, .text = text};
  }

  void open(DocumentNode node, YAML::anchor_t anchor) {
    require_depth(1);
    open_.push_back({.node = std::move(node), .anchor = anchor});
  }

  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    std::set<std::string> keys;
    for (const DocumentNode& child : done.node.children) keys.insert(child.key);
    for (DocumentNode& map : done.merged) {
      if (map.kind != Kind::Map) refuse("the merge key << needs a map");
      for (DocumentNode& child : map.children) {
        if (keys.insert(child.key).second) done.node.children.push_back(std::move(child));
      }
    }
    add(std::move(done.node), done.anchor);
  }

  void add(DocumentNode node, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) {
      spend(bytes_of(node));
      anchors_[anchor] = node;
    }
    if (open_.empty()) {
      root_ = std::move(node);
    } else if (open_.back().node.kind == Kind::List) {
      open_.back().node.children.push_back(std::move(node));
    } else {
      add_to_map(open_.back(), std::move(node));
    }
  }

  void add_to_map(Open& map, DocumentNode node) {
    const auto key = std::exchange(map.key, std::nullopt);
    if (!key) {
      if (node.kind != Kind::Scalar) refuse("a key must be a word");
      map.key = std::move(node);
    } else if (key->text != "<<") {
      node.key = key->text;
      node.line = key->line;
      map.node.children.push_back(std::move(node));
    } else if (node.kind == Kind::List) {
      std::ranges::move(node.children, std::back_inserter(map.merged));
    } else {
      map.merged.push_back(std::move(node));
    }
  }

  std::string file_;
  int line_ = 0;
  size_t spent_ = 0;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, DocumentNode> anchors_;
  DocumentNode root_;
};

// JSON writes a character above U+FFFF as two escapes, which YAML has as one.
std::string join_surrogates(std::string_view text) {
  const auto escaped = [&](size_t at) {
    uint32_t code = 0;
    if (at + 6 > text.size() || text.substr(at, 2) != "\\u") return code;
    std::from_chars(text.data() + at + 2, text.data() + at + 6, code, 16);
    return code;
  };
  std::string result;
  for (size_t at = 0; at < text.size();) {
    if (escaped(at) >> 10U == 0x36 && escaped(at + 6) >> 10U == 0x37) {
      const uint32_t code = 0x10000 + ((escaped(at) & 0x3ffU) << 10U) + (escaped(at + 6) & 0x3ffU);
      result += fmt::format("\\U{:08x}", code);
      at += 12;
    } else {
      const size_t length = text[at] == '\\' ? 2 : 1;
      result += text.substr(at, length);
      at += length;
    }
  }
  return result;
}

// JSON is read as YAML, of which it is otherwise a subset.
DocumentNode parse(const std::string& text, const std::string& file) {
  std::istringstream stream(trim(text).starts_with('{') ? join_surrogates(text) : text);
  YAML::Parser parser(stream);
  TreeBuilder builder(file);
  DocumentNode root;
  // On some stray characters yaml-cpp reports empty documents without end.
  constexpr int most_documents = 8;
  for (int count = 1; parser.HandleNextDocument(builder); ++count) {
    DocumentNode next = builder.take_root();
    if (count == most_documents) fail("{}:{}: this is not valid YAML or JSON", file, next.line);
    if (next.kind == Kind::Null) continue;
    if (root.kind != Kind::Null)
      fail("{}:{}: a second document starts. Keep one.", file, next.line);
    root = std::move(next);
  }
  return root;
}

// yaml-cpp's own words seldom name the cause, and it may notice it a line late.
std::string explain(const YAML::Exception& error, const std::string& text) {
  std::istringstream lines(text);
  std::string previous;
  std::string line;
  bool has_comment = false;
  for (int index = 0; index <= error.mark.line; ++index) {
    previous = line;
    std::getline(lines, line);
    const std::string spaced = ' ' + std::string(trim(line));
    has_comment = has_comment || spaced.find(" //") != std::string::npos ||
                  spaced.find(" /*") != std::string::npos;
  }
  if (line.starts_with('\t')) return "indent with spaces, not tabs";
  if (line.starts_with("```")) return "delete the lines of backticks that came with the text";
  if ((previous + line).find("\xc2\xa0") != std::string::npos) {
    return "replace the no-break space here, or on the line before, by a plain one";
  }
  if (has_comment) return "JSON has no comments";
  if (line.find("aws_") != std::string::npos) return "see the AWS key, whose value is not shown";
  return fmt::format("{}, at '{}'", printable(error.msg), printable(trim(line)));
}

}  // namespace

DocumentNode read_document(const std::filesystem::path& path) {
  const std::string file = printable(path.string());
  DocumentNode root = parse_document(read_small_file(path), file);
  if (root.kind == Kind::Null) fail("{} is empty", file);
  return root;
}

DocumentNode parse_document(std::string_view bytes, const std::string& name) {
  // Only UTF-16 and UTF-32 have a zero byte this early, and yaml-cpp decodes those itself.
  std::string text = bytes.find('\0') >= 4 ? normalize_text(bytes, name) : std::string(bytes);
  try {
    DocumentNode root = parse(text, name);
    if (root.kind == Kind::Scalar || root.kind == Kind::List)
      fail("{}:{}: expected lines like `key: value`", name, root.line);
    return root;
  } catch (const YAML::Exception& error) {
    std::erase(text, '\0');  // Makes ASCII in UTF-16 or UTF-32 readable.
    fail("{}:{}: this is not valid YAML or JSON: {}", name, error.mark.line + 1,
         explain(error, text));
  }
}

}  // namespace accel::detail
