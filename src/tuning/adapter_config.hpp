// PEFT's adapter_config.json.
#pragma once

#include <accel/adapters.hpp>

#include "formats/files.hpp"

namespace accel::detail {

inline constexpr std::string_view adapter_config_name = "adapter_config.json";

/// Throws `Damage` if the file is malformed, and `Error` for an option that accel lacks.
LoraConfig read_adapter_config(const Path& path);
std::string render_adapter_config(const LoraConfig& config);

}  // namespace accel::detail
