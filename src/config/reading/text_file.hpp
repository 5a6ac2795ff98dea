// Small files that people edit.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace accel::detail {

/// The file's bytes. Throws if it cannot be read, or is over 1 MiB.
std::string read_small_file(const std::filesystem::path& path);

/// UTF-8 text with LF line ends and no byte-order mark. Throws at a control character, and so for
/// UTF-16 too.
std::string normalize_text(std::string_view bytes, std::string_view file_name);

/// Makes the folders, and replaces the file in one step, so that a failure leaves the old one.
void write_text_file(const std::filesystem::path& path, std::string_view text);

}  // namespace accel::detail
