// Small files that people edit.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace accel::detail {

/// The file as UTF-8 with LF line ends, from UTF-8 or UTF-16 with any. Throws if it cannot be read,
/// is over 1 MiB or is not text.
std::string read_text_file(const std::filesystem::path& path);

/// Makes the folders, and replaces the file in one step, so that a failure leaves the old one.
void write_text_file(const std::filesystem::path& path, std::string_view text);

}  // namespace accel::detail
