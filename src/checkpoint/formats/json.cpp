#include "checkpoint/formats/json.hpp"

#include <limits>

namespace accel::detail {
namespace {

int64_t as_count(const Json& item, const char* key) {
  if (!item.is_number_unsigned() || item.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
    throw Malformed("'{}' holds something other than a count", key);
  }
  return item.get<int64_t>();
}

// The parser's own callback would take quadratic time in the number of tensors.
bool is_shallow(std::string_view text) {
  constexpr int deepest = 32;
  int depth = 0;
  bool in_string = false;
  for (size_t index = 0; index < text.size() && depth <= deepest; ++index) {
    const char letter = text[index];
    if (letter == '\\') ++index;
    if (letter == '"') in_string = !in_string;
    if (in_string) continue;
    if (letter == '[' || letter == '{') ++depth;
    if (letter == ']' || letter == '}') --depth;
  }
  return depth <= deepest;
}

}  // namespace

std::string read_json_text(const InputFile& file, int64_t offset, uint64_t bytes) {
  constexpr uint64_t most = 100'000'000;  // The limit of safetensors' reference implementation.
  if (bytes > most || std::cmp_greater(bytes, file.size() - offset)) {
    throw Malformed("it announces a header of {} bytes", bytes);
  }
  return file.read(offset, static_cast<int64_t>(bytes));
}

Json parse_json(std::string_view text) {
  if (!is_shallow(text)) throw Malformed("its JSON is nested too deeply");
  Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) throw Malformed("it does not hold a JSON object");
  return json;
}

const Json& member(const Json& object, const char* key, Json::value_t type) {
  const auto found = object.find(key);
  if (found == object.end() || found->type() != type) {
    throw Malformed("there is no {} '{}'", Json(type).type_name(), key);
  }
  return *found;
}

std::string text_in(const Json& object, const char* key) {
  return member(object, key, Json::value_t::string).get<std::string>();
}

int64_t count_in(const Json& object, const char* key) {
  return as_count(member(object, key, Json::value_t::number_unsigned), key);
}

std::vector<int64_t> counts_in(const Json& object, const char* key) {
  std::vector<int64_t> counts;
  for (const Json& item : member(object, key, Json::value_t::array)) {
    counts.push_back(as_count(item, key));
  }
  return counts;
}

std::string render_json(const Json& json, int indent) try {
  return json.dump(indent);
} catch (const Json::type_error& error) {
  fail("cannot store a name that is not UTF-8: {}", error.what());
}

}  // namespace accel::detail
