#include "tracking/mlflow_names.hpp"

#include <fmt/format.h>

namespace accel::detail {
namespace {

// The server also uses a key as a path, and refuses one that is not in its normal form.
bool spoils_key_as_path(std::string_view name, size_t place) {
  const bool begins_part = place == 0 || name[place - 1] == '/';
  if (name[place] == '/') return begins_part || place + 1 == name.size();
  if (!begins_part) return false;
  const std::string_view part = name.substr(place, name.find('/', place) - place);
  return part == "." || part == ".." || (place == 0 && part.starts_with(".."));
}

bool looks_like_key_code(std::string_view rest) {
  const auto is_digit = [](char letter) {
    return std::string_view("0123456789ABCDEF").find(letter) != std::string_view::npos;
  };
  return rest.size() >= 4 && rest.starts_with("_x") && is_digit(rest[2]) && is_digit(rest[3]);
}

}  // namespace

std::string mlflow_key(std::string_view name, KeyLetters letters) {
  std::string key;
  for (size_t place = 0; place < name.size(); ++place) {
    const auto byte = static_cast<unsigned char>(name[place]);
    const bool is_allowed =
        byte >= 0x80 ? letters == KeyLetters::Any
                     : std::isalnum(byte) != 0 ||
                           std::string_view("_-. :/").find(name[place]) != std::string_view::npos;
    const bool is_plain =
        is_allowed && !spoils_key_as_path(name, place) && !looks_like_key_code(name.substr(place));
    key += is_plain ? std::string(1, name[place]) : fmt::format("_x{:02X}_", byte);
  }
  return mlflow_name(std::move(key));
}

std::string mlflow_name(std::string text) {
  constexpr int64_t longest = 250;
  const auto begins_character = [](unsigned char byte) { return (byte & 0xc0U) != 0x80; };
  if (std::ranges::count_if(text, begins_character) <= longest) return text;
  return shortened_to(longest, std::move(text), '-');
}

std::string python_text(const nlohmann::json& value) {
  if (value.is_string()) return value;
  if (value.is_boolean()) return value.get<bool>() ? "True" : "False";
  return value.is_null() ? "None" : value.dump();
}

}  // namespace accel::detail
