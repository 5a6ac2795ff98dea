#pragma once

#include "config/config.hpp"

namespace accel::detail {

/// The settings as a config file, with each one's origin in a comment. Training settings are listed
/// even at their defaults.
std::string render_settings(const Config& config);

/// The reference page of all keys, in Markdown.
std::string render_reference();

}  // namespace accel::detail
