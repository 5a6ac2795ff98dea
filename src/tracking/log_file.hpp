// The files that trackers and the profiler write, which several processes may share.
#pragma once

#include <accel/tracker.hpp>

#include <filesystem>

#include "base/process.hpp"

namespace accel::detail {

std::filesystem::path run_folder(const std::filesystem::path& logging_dir, const TrackerRun& run);

/// Makes the folder, and throws unless files can be written in it.
void require_writable(const std::filesystem::path& folder);

/// "7.png" for the first, then "7_2.png" and so on.
std::filesystem::path numbered(const std::filesystem::path& path, int64_t number);

/// Makes an empty file with the first `numbered` name, from `first` on, that is free.
std::filesystem::path reserve_file(const std::filesystem::path& path, int64_t first = 1);

/// An open file that no other `LogFile`, in any process, can open meanwhile. All calls throw an
/// `Error` that names the file.
class LogFile {
 public:
  /// Makes the file and its folders if need be, and waits for the lock.
  explicit LogFile(std::filesystem::path path);
  /// Null if the file is missing or locked.
  static std::unique_ptr<LogFile> if_free(std::filesystem::path path);
  LogFile(const LogFile&) = delete;
  LogFile& operator=(const LogFile&) = delete;
  ~LogFile();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] int64_t size() const;
  /// Fewer bytes if the file ends first.
  [[nodiscard]] std::string read(int64_t offset, int64_t count) const;
  [[nodiscard]] bool ends_with(std::string_view bytes) const;

  /// Writes all of the bytes or none.
  void append(std::string_view bytes);
  void truncate(int64_t size);
  /// Renames this file to `old`, whose permissions it gets. A crash leaves one of the two whole.
  void replace(const LogFile& old);

 private:
  LogFile(std::filesystem::path path, File file);
  void require(bool has_worked) const;

  std::filesystem::path path_;
  File file_;
};

/// Bytes on their way to a file. What a full disk refuses stays here.
class Unwritten {
 public:
  /// Throws if 256 MiB are waiting already.
  void add(std::string_view bytes);
  void append_to(LogFile& file);
  std::string take() { return std::exchange(bytes_, {}); }

  [[nodiscard]] bool empty() const { return bytes_.empty(); }
  /// Whether enough has come together to be written before the next flush.
  [[nodiscard]] bool is_large() const { return bytes_.size() > (size_t{16} << 20); }

 private:
  std::string bytes_;
};

/// Counts the values that one name gets at one step, so that each can have a file of its own.
class RepeatCounter {
 public:
  /// 1 for the first value since the name's step changed.
  int64_t count(const std::string& name, int64_t step);

 private:
  std::map<std::string, std::pair<int64_t, int64_t>> step_and_count_;
};

}  // namespace accel::detail
