// The files that trackers and the profiler write, which several processes may share.
#pragma once

#include <accel/tracker.hpp>

#include "formats/files.hpp"

namespace accel::detail {

Path run_folder(const Path& logging_dir, const TrackerRun& run);

/// Makes the folder, and throws unless files can be written in it.
void require_writable(const Path& folder);

/// Returns "7.png" for the number 1, then "7_2.png" and so on.
Path numbered(const Path& path, int64_t number);

/// Makes an empty file with the first `numbered` name, from `first` on, that is free.
Path reserve_file(const Path& path, int64_t first = 1);

/// A file that is open for appending, and locked against every other `LogFile` of any process.
/// A call that fails throws an `Error` that names the file.
class LogFile {
 public:
  /// Makes the file and its folders if need be, and waits for the lock.
  explicit LogFile(Path path);
  /// Opens the file without waiting. Returns null if it is missing or locked.
  static std::unique_ptr<LogFile> if_free(Path path);
  LogFile(const LogFile&) = delete;
  LogFile& operator=(const LogFile&) = delete;
  ~LogFile();

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] int64_t size() const;
  /// Returns fewer bytes if the file ends first.
  [[nodiscard]] std::string read(int64_t offset, int64_t count) const;
  [[nodiscard]] bool ends_with(std::string_view bytes) const;

  /// Writes all of the bytes or none.
  void append(std::string_view bytes);
  void truncate(int64_t size);
  /// Renames this file to `old`, whose permissions it gets. A crash leaves one of the two whole.
  void replace(const LogFile& old);

 private:
  LogFile(Path path, File file);
  void require(bool has_worked) const;

  Path path_;
  File file_;
};

/// Bytes that wait to be appended to a file. They stay here while the disk is full.
class WriteBuffer {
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
  /// Returns 1 for the name's first value at this step, then 2 and so on.
  int64_t count(const std::string& name, int64_t step);

 private:
  std::map<std::string, std::pair<int64_t, int64_t>> step_and_count_;
};

}  // namespace accel::detail
