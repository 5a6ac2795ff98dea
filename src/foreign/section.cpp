#include "foreign/section.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/report.hpp"
#include "base/text.hpp"

namespace accel::detail {

Section::Section(DocumentNode node) : map_(std::move(node)) {
  if (map_.kind == DocumentNode::Kind::List) refuse(map_, "a word or a map");
  if (map_.kind != DocumentNode::Kind::Scalar) return;
  map_.children.push_back({.kind = map_.kind, .key = "type", .line = map_.line, .text = map_.text});
}

void Section::refuse(const DocumentNode& node, std::string_view wanted) {
  const bool is_word = node.kind == DocumentNode::Kind::Scalar;
  fail("{}:{}: {} needs {}{}", trainer_config_name, node.line, node.key, wanted,
       is_word ? fmt::format(", not '{}'", printable(node.text)) : "");
}

const DocumentNode* Section::find(const std::string& key, bool is_required) {
  known_.push_back(key);
  const DocumentNode* found = nullptr;
  for (const DocumentNode& child : map_.children) {
    if (child.key != key) continue;
    if (found != nullptr) fail("{}:{}: {} is given twice", trainer_config_name, child.line, key);
    found = &child;
  }
  if (found != nullptr && found->kind != DocumentNode::Kind::Null) return found;
  if (is_required)
    fail("{}:{}: {} needs the key {}", trainer_config_name, map_.line, map_.key, key);
  return nullptr;
}

std::optional<Section> Section::section(const std::string& key) {
  const DocumentNode* node = find(key);
  return node == nullptr ? std::nullopt : std::optional(Section(*node));
}

std::optional<std::string> Section::text(const std::string& key) {
  const DocumentNode* node = find(key);
  if (node == nullptr) return std::nullopt;
  if (node->kind != DocumentNode::Kind::Scalar) refuse(*node, "a text");
  return node->text;
}

std::string Section::type(const std::vector<std::string>& choices) {
  DocumentNode node = *find("type", /*is_required=*/true);
  std::string word = lower_case(trim(node.text));
  node.key = map_.key;
  if (std::ranges::find(choices, word) == choices.end())
    refuse(node, fmt::format("one of {}", fmt::join(choices, ", ")));
  return word;
}

bool Section::boolean(const std::string& key) {
  const DocumentNode* node = find(key);
  if (node == nullptr) return false;
  const auto value = parse_boolean(node->text);
  if (!value) refuse(*node, "true or false");
  return *value;
}

double Section::number(const std::string& key, std::optional<double> fallback, double most) {
  const DocumentNode* node = find(key, !fallback);
  if (node == nullptr) return fallback.value_or(0);
  const auto value = parse_number(node->text);
  if (value && *value >= 0 && *value <= most) return *value;
  refuse(*node, most < std::numeric_limits<double>::max()
                    ? fmt::format("a number from 0 to {}", most)
                    : "a number of 0 or more");
}

int64_t Section::integer(const std::string& key, std::optional<int64_t> fallback, int64_t least) {
  const DocumentNode* node = find(key, !fallback);
  if (node == nullptr) return fallback.value_or(0);
  const auto value = parse_integer(node->text);
  if (value && *value >= least) return *value;
  refuse(*node, least < 0 ? "a whole number" : fmt::format("a whole number of {} or more", least));
}

std::tuple<double, double> Section::betas(std::tuple<double, double> fallback) {
  const DocumentNode* node = find("betas");
  if (node == nullptr) return fallback;
  std::vector<double> values;
  values.reserve(node->children.size());
  for (const DocumentNode& child : node->children)
    values.push_back(parse_number(child.text).value_or(-1));
  if (node->kind != DocumentNode::Kind::List || values.size() != 2 ||
      std::ranges::any_of(values, [](double value) { return value < 0 || value >= 1; }))
    refuse(*node, "two numbers from 0 to below 1, such as [0.9, 0.999]");
  return {values[0], values[1]};
}

void Section::finish() const {
  for (const DocumentNode& child : map_.children) {
    if (std::ranges::find(known_, child.key) != known_.end()) continue;
    fail("{}:{}: the key '{}' is unknown here. The keys are {}.", trainer_config_name, child.line,
         printable(child.key), fmt::join(known_, ", "));
  }
}

}  // namespace accel::detail
