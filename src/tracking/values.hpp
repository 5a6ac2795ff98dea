// Logged values in the forms that trackers store.
#pragma once

#include <accel/tracker.hpp>

#include <nlohmann/json.hpp>

namespace accel::detail {

/// Validates the values and copies them to the CPU, with names and strings in UTF-8.
LogValues copy_for_trackers(const LogValues& values);

double seconds_since_1970();

/// Replaces bytes that are not UTF-8 by U+FFFD.
std::string as_utf8(std::string_view text);
/// A hash of 16 hex digits. It is stored, so it must be the same in every release.
std::string hex_hash(std::string_view text);
/// Cuts a text to at most `bytes`, between two UTF-8 characters.
std::string cut_to(size_t bytes, const std::string& text);
/// Cuts a text that is longer than `bytes`, and ends it in `joint` and the hash of the whole.
std::string shortened_to(size_t bytes, std::string text, char joint);
/// Escapes a name for use as one component of a path. Different names give different results.
std::string as_file_name(std::string_view name);
/// Writes a whole number without a fraction, and "NaN", "Infinity" and "-Infinity" as strings.
nlohmann::json as_json(double number);
/// Converts a number or a string. Booleans and integers keep their type.
nlohmann::json hyperparameter_json(const LogValue& value);
/// Spells a value as Python's `str` does, which is what MLflow's client sends.
std::string python_text(const nlohmann::json& value);
std::string as_png(const Image& image);

/// A histogram's moments, and equal bins from its minimum to its maximum. No values give no bins.
struct Bins {
  explicit Bins(const Histogram& histogram);

  double count = 0;
  double min = 0;
  double max = 0;
  double sum = 0;
  double sum_of_squares = 0;
  std::vector<double> upper_edges;
  std::vector<double> counts;
};

}  // namespace accel::detail
