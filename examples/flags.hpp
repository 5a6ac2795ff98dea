// The examples' command lines: "--name value" pairs.
#pragma once

#include <charconv>
#include <map>
#include <span>
#include <stdexcept>
#include <string>

namespace example {

class Flags {
 public:
  /// `defaults` lists every flag that exists.
  Flags(std::span<char*> words, std::map<std::string, std::string> defaults)
      : values_(std::move(defaults)) {
    std::string usage = "usage: " + std::string(words[0]);
    for (const auto& [name, value] : values_)
      usage.append(" [").append(name + " ").append(value + "]");
    for (size_t index = 1; index < words.size(); index += 2) {
      if (!values_.contains(words[index]) || index + 1 == words.size()) {
        throw std::invalid_argument(usage);
      }
      values_[words[index]] = words[index + 1];
    }
  }

  [[nodiscard]] const std::string& text(const std::string& name) const { return values_.at(name); }

  [[nodiscard]] int64_t count(const std::string& name) const {
    const std::string& value = text(name);
    int64_t number = 0;
    const auto result = std::from_chars(value.data(), value.data() + value.size(), number);
    if (result.ptr != value.data() + value.size() || number < 1) {
      throw std::invalid_argument(name + " needs a positive whole number, not '" + value + "'");
    }
    return number;
  }

 private:
  std::map<std::string, std::string> values_;
};

}  // namespace example
