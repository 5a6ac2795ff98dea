// One map of a trainer's YAML text, whose keys must all be read.
#pragma once

#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "config/reading/document.hpp"

namespace accel::detail {

/// Each getter throws, with the line, for a value of the wrong kind or range.
class Section {
 public:
  /// A single word stands for a map with that `type`.
  explicit Section(DocumentNode node);

  [[nodiscard]] std::optional<Section> section(const std::string& key);
  [[nodiscard]] std::optional<std::string> text(const std::string& key);
  /// The key `type`, which must be there and be one of `choices`, in any case.
  [[nodiscard]] std::string type(const std::vector<std::string>& choices);
  [[nodiscard]] bool boolean(const std::string& key);
  /// Without a `fallback` the key must be there.
  [[nodiscard]] double number(const std::string& key, std::optional<double> fallback,
                              double most = std::numeric_limits<double>::max());
  [[nodiscard]] int64_t integer(const std::string& key, std::optional<int64_t> fallback,
                                int64_t least = 0);
  /// Two numbers from 0 to below 1.
  [[nodiscard]] std::tuple<double, double> betas(std::tuple<double, double> fallback);

  /// Throws if the map has a key that no getter has asked for.
  void finish() const;

 private:
  const DocumentNode* find(const std::string& key, bool is_required = false);
  [[noreturn]] static void refuse(const DocumentNode& node, std::string_view wanted);

  DocumentNode map_;
  std::vector<std::string> known_;
};

/// What messages call the text.
inline constexpr std::string_view trainer_config_name = "the trainer's config";

}  // namespace accel::detail
