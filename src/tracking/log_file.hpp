#pragma once

#include <accel/tracker.hpp>

#include <filesystem>

#include "base/process.hpp"

namespace accel::detail {

std::filesystem::path run_folder(const std::filesystem::path& logging_dir, const TrackerRun& run);

/// Makes the folder, and throws unless files can be written in it.
void require_writable(const std::filesystem::path& folder);

/// A file that only grows. What a full disk refuses is kept for the next `flush`.
class LogFile {
 public:
  explicit LogFile(std::filesystem::path path) : path_(std::move(path)) {}

  /// Throws if too much is waiting.
  void add(std::string_view bytes);
  /// Makes the file and its folders if need be.
  void flush();

 private:
  std::filesystem::path path_;
  File file_;
  std::string waiting_;
};

}  // namespace accel::detail
