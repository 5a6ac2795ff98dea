// JSON from files that cannot be trusted. Everything here that reads throws `Malformed`.
#pragma once

#include <nlohmann/json.hpp>

#include "formats/files.hpp"
#include "formats/limits.hpp"

namespace accel::detail {

using Json = nlohmann::json;

/// Reads JSON text from a file. It checks the size against the limit before it allocates.
std::string read_json_text(const InputFile& file, int64_t offset, uint64_t bytes);
/// Throws unless the text is within `file_limits`. It allocates nothing.
void require_json_limits(std::string_view text,
                         file_limits::JsonLimits limits = file_limits::listing_json);
/// Parses a JSON object, within `file_limits`.
Json parse_json(std::string_view text, file_limits::JsonLimits limits = file_limits::listing_json);

const Json& member(const Json& object, const char* key, Json::value_t type);
std::string text_in(const Json& object, const char* key);
/// A count is an integer that is not negative.
int64_t count_in(const Json& object, const char* key);
std::vector<int64_t> counts_in(const Json& object, const char* key);

/// Throws `Error` if a string is not UTF-8.
std::string render_json(const Json& json, int indent = -1);

}  // namespace accel::detail
