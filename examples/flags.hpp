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
    return parse<int64_t>(name, 1, "a positive whole number");
  }

  [[nodiscard]] double number(const std::string& name) const {
    return parse<double>(name, 0, "a number from 0");
  }

 private:
  template <typename Number>
  [[nodiscard]] Number parse(const std::string& name, Number least, const char* need) const {
    const std::string& value = text(name);
    Number parsed = -1;
    const auto result = std::from_chars(value.data(), value.data() + value.size(), parsed);
    if (result.ptr != value.data() + value.size() || !(parsed >= least)) {
      throw std::invalid_argument(name + " needs " + need + ", not '" + value + "'");
    }
    return parsed;
  }

  std::map<std::string, std::string> values_;
};

}  // namespace example
