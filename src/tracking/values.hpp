// Logged values in the forms that trackers store.
#pragma once

#include <accel/tracker.hpp>

#include <nlohmann/json.hpp>

namespace accel::detail {

/// Checked copies, as the `Tracker` interface promises them, with names and texts in UTF-8.
LogValues for_trackers(const LogValues& values);

double seconds_since_1970();

/// Bytes that are not UTF-8 become U+FFFD.
std::string as_utf8(std::string_view text);
/// Sixteen hex digits that stand for the text, the same in every release.
std::string fingerprint_of(std::string_view text);
/// A longer text is cut between two characters, and ends in `joint` and its fingerprint.
std::string shortened_to(size_t bytes, std::string text, char joint);
/// Safe as one component of a path, and different for different names, however long.
std::string as_file_name(std::string_view name);
/// A whole number has no fraction. JSON lacks "NaN", "Infinity" and "-Infinity", so they are texts.
nlohmann::json as_json(double number);
/// Of a number or a text. Booleans and integers stay as they were given.
nlohmann::json hyperparameter_json(const LogValue& value);
std::string as_png(const Image& image);

/// Equal bins from the least value to the greatest. There are none without values.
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
