#include "base/text.hpp"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <ctime>
#include <numeric>

namespace accel::detail {
namespace {

// Bounds the time that `edit_distance` takes.
constexpr size_t longest_name = 100;

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

// Not std::tolower, which follows the host program's locale.
std::string shift_letters(std::string_view text, char from, char to) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= from && letter < from + 26) letter = static_cast<char>(letter - from + to);
  }
  return result;
}

template <typename Number>
std::optional<Number> parse_whole_text(std::string_view text) {
  text = trim(text);
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  std::string digits;
  for (size_t index = 0; index < text.size(); ++index) {
    const bool groups_digits = text[index] == '_' && index > 0 && is_digit(text[index - 1]) &&
                               index + 1 < text.size() && is_digit(text[index + 1]);
    if (!groups_digits) digits += text[index];
  }
  Number number{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc() || end != digits.data() + digits.size()) return std::nullopt;
  return number;
}

size_t edit_distance(std::string_view left, std::string_view right) {
  std::vector<size_t> row(right.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const char letter : left) {
    size_t diagonal = row[0]++;
    for (size_t column = 1; column < row.size(); ++column) {
      const size_t replaced = diagonal + (letter == right[column - 1] ? 0 : 1);
      diagonal = row[column];
      row[column] = std::min({replaced, row[column] + 1, row[column - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string lower_case(std::string_view text) { return shift_letters(text, 'A', 'a'); }
std::string upper_case(std::string_view text) { return shift_letters(text, 'a', 'A'); }

std::string_view trim(std::string_view text) {
  constexpr std::array<std::string_view, 5> spaces{" ", "\t", "\r", "\n", "\xc2\xa0"};
  for (size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view space : spaces) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (size_t begin = 0; !text.empty() && begin <= text.size();) {
    const size_t end = std::min(text.find(separator, begin), text.size());
    parts.emplace_back(trim(text.substr(begin, end - begin)));
    begin = end + 1;
  }
  return parts;
}

std::optional<bool> parse_boolean(std::string_view text) {
  const std::string word = lower_case(trim(text));
  for (const char* yes : {"true", "yes", "on", "y", "t", "1"}) {
    if (word == yes) return true;
  }
  for (const char* no : {"false", "no", "off", "n", "f", "0"}) {
    if (word == no) return false;
  }
  return std::nullopt;
}

std::optional<double> parse_number(std::string_view text) {
  const auto number = parse_whole_text<double>(text);
  return number && std::isfinite(*number) ? number : std::nullopt;
}

std::optional<int64_t> parse_integer(std::string_view text) {
  if (const auto integer = parse_whole_text<int64_t>(text)) return integer;
  constexpr double largest_exact = 0x1p53;
  const auto number = parse_number(text);
  if (!number || std::abs(*number) > largest_exact || std::trunc(*number) != *number) {
    return std::nullopt;
  }
  return static_cast<int64_t>(*number);
}

std::string nearest(std::string_view word, std::span<const std::string> candidates) {
  const std::string lower = lower_case(word.substr(0, longest_name));
  const auto best = std::ranges::min_element(candidates, {}, [&](const std::string& candidate) {
    return edit_distance(lower, lower_case(candidate));
  });
  return best == candidates.end() ? "" : *best;
}

bool is_misspelling(std::string_view word, std::span<const std::string> names) {
  const std::string lower = lower_case(word.substr(0, longest_name));
  return std::ranges::any_of(names, [&](const std::string& name) {
    if (name.size() > 4) return edit_distance(lower, lower_case(name)) <= 2;
    return edit_distance(lower, name) <= 1 || std::ranges::is_permutation(lower, name);
  });
}

std::string printable(std::string_view text, size_t longest) {
  std::string result;
  for (const char letter : text.substr(0, longest)) {
    const auto byte = static_cast<unsigned char>(letter);
    result += byte < ' ' || byte == 0x7f ? fmt::format("\\x{:02x}", byte) : std::string(1, letter);
  }
  return text.size() > longest ? result + "..." : result;
}

std::string local_time(const char* format) {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  return fmt::format(fmt::runtime(fmt::format("{{:{}}}", format)), *localtime_r(&now, &parts));
}

std::string shell_quoted(std::span<const std::string> words) {
  constexpr std::string_view plain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789%+,-./:=@_";
  std::string line;
  for (const std::string& word : words) {
    if (!line.empty()) line += ' ';
    if (!word.empty() && word.find_first_not_of(plain) == std::string::npos) {
      line += word;
      continue;
    }
    line += '\'';
    for (const char letter : word) line += letter == '\'' ? "'\\''" : std::string(1, letter);
    line += '\'';
  }
  return line;
}

}  // namespace accel::detail
