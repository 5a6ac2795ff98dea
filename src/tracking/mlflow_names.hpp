// Names and values as an MLflow server takes them.
#pragma once

#include "tracking/values.hpp"

namespace accel::detail {

/// The server takes letters of any script in a key, but no symbols. Only it can tell them apart.
enum class KeyLetters : std::uint8_t { Any, Ascii };

/// A key for a metric, a parameter or a tag, different for different names. A byte that the server
/// refuses becomes its code, as in "acc_x40_1" for "acc@1".
std::string mlflow_key(std::string_view name, KeyLetters letters);

/// At most the 250 characters that the server's tables hold, and different for different texts.
std::string mlflow_name(std::string text);

/// As Python's `str` spells a number, a boolean or a text, which is what MLflow's client sends.
std::string python_text(const nlohmann::json& value);

}  // namespace accel::detail
