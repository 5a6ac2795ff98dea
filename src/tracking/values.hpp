// Logged values in the forms that trackers store.
#pragma once

#include <accel/tracker.hpp>

#include <nlohmann/json.hpp>

namespace accel::detail {

/// Checked copies, as the `Tracker` interface promises them, with names and texts in UTF-8.
LogValues for_trackers(const LogValues& values);

/// Bytes that are not UTF-8 become U+FFFD.
std::string as_utf8(std::string_view text);
/// Safe as one component of a path, and different for different names.
std::string as_file_name(std::string_view name);
/// A whole number has no fraction. JSON lacks "NaN", "Infinity" and "-Infinity", so they are texts.
nlohmann::json as_json(double number);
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
