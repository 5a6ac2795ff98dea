#include "formats/json.hpp"

#include <limits>

#include "formats/bytes.hpp"
#include "formats/limits.hpp"

namespace accel::detail {
namespace {

int64_t as_count(const Json& item, const char* key) {
  if (!item.is_number_unsigned() || item.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
    throw Malformed("'{}' holds something other than a count", key);
  }
  return item.get<int64_t>();
}

void require_json_size(uint64_t bytes, int64_t limit) {
  if (std::cmp_less_equal(bytes, limit)) return;
  throw Malformed("it announces a header of {} bytes: the limit is {}", bytes, limit);
}

}  // namespace

std::string read_json_text(const InputFile& file, int64_t offset, uint64_t bytes) {
  require_no_lfs_pointer(file);
  require_json_size(bytes, file_limits::listing_json.bytes);
  if (std::cmp_greater(bytes, file.size() - offset))
    throw Malformed("it announces a header of {} bytes, so it may have been cut short", bytes);
  return file.read(offset, static_cast<int64_t>(bytes));
}

// The parser's own callback would take quadratic time in the number of tensors.
void require_json_limits(std::string_view text, file_limits::JsonLimits limits) {
  require_json_size(text.size(), limits.bytes);
  int64_t depth = 0;
  int64_t values = 0;
  bool in_string = false;
  for (size_t index = 0; index < text.size(); ++index) {
    const char letter = text[index];
    if (letter == '\\') ++index;
    if (letter == '"') in_string = !in_string;
    if (in_string) continue;
    const bool opens = letter == '[' || letter == '{';
    if (letter == ']' || letter == '}') --depth;
    if (opens && ++depth > limits.depth) {
      throw Malformed("its JSON is nested too deeply: the limit is {} levels", limits.depth);
    }
    if ((opens || letter == ',') && ++values > limits.values) {
      throw Malformed("its JSON has too many values: the limit is {}", limits.values);
    }
  }
}

Json parse_json(std::string_view text, file_limits::JsonLimits limits) {
  require_json_limits(text, limits);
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
