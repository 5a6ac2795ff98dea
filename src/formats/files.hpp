// File-system calls that throw errors with the path in them. Checkpoints use no others.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/process.hpp"
#include "base/report.hpp"

namespace accel::detail {

using Path = std::filesystem::path;

/// Formats a path for a message, with control characters escaped.
std::string shown(const Path& path);

/// What a parser throws. `reading` turns it into `Damage` that names the file.
class Malformed : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Malformed(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

/// Returns `parse()`. If that throws `Malformed`, throws `Damage` that names `path` instead.
template <typename Parse>
auto reading(const Path& path, Parse parse) {
  try {
    return parse();
  } catch (const Malformed& error) {
    throw Damage(fmt::format("cannot read {}: {}", shown(path), error.what()));
  }
}

/// Whether an untrusted relative path stays inside the folder that it is joined to.
bool stays_inside(std::string_view name);

/// CRC-32, as in zip files, continued from `earlier`.
uint32_t checksum(std::string_view bytes, uint32_t earlier = 0);

/// A regular file. Any number of threads may read it.
class InputFile {
 public:
  /// `Closed` reopens the file for each read, since a process may have only so many files open. A
  /// read then throws if the file has been replaced.
  enum class Keep : std::uint8_t { Open, Closed };

  /// Throws `Damage` if it is missing, and `Error` if it may not be read.
  explicit InputFile(Path path, Keep keep = Keep::Open);

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] int64_t size() const { return size_; }

  /// These throw `Damage` unless all the bytes are there.
  void read(int64_t offset, std::span<char> bytes) const;
  [[nodiscard]] std::string read(int64_t offset, int64_t count) const;
  /// Passes the bytes to `take`, in chunks that fit in the CPU's cache.
  void scan(int64_t offset, int64_t count, const std::function<void(std::string_view)>& take) const;

 private:
  void require_within(int64_t offset, int64_t count) const;

  Path path_;
  File file_;
  int64_t size_ = 0;
  std::array<int64_t, 3> version_{};  // Its size, and the time of its last write.
};

/// A new file. It is durable once `finish` has returned and its folder has been synced.
class OutputFile {
 public:
  explicit OutputFile(Path path);

  void write(std::string_view bytes);
  void finish();

 private:
  Path path_;
  File file_;
  int64_t written_ = 0;
  int64_t submitted_ = 0;  // The bytes that the kernel has been asked to write back.
};

void write_file(const Path& path, std::string_view bytes);
/// Makes missing parents too, and syncs the folder that holds each.
void make_folders(const Path& folder);
/// Calls `fsync` on a file or a folder.
void sync_path(const Path& path);
void rename_path(const Path& from, const Path& to);
/// Gives `to` the permissions of `from`, if that is a file.
void copy_permissions(const Path& from, const Path& to);
/// Removes a file or an empty folder. Does nothing for a missing path or a folder with contents.
void remove_path(const Path& path);
/// Removes a path with all its contents, without following links.
void remove_tree(const Path& path);

/// Whether `path` still names the open file. The last holder of a lock may have replaced it.
bool is_still_named(const File& file, const Path& path);
/// Whether the path exists, even as a dangling link. Throws if that cannot be found out.
bool is_present(const Path& path);
/// Throws if the path, or a folder above it, is a link that leads nowhere.
void require_no_dangling_link(const Path& path);
/// The sorted names of a folder's entries. A missing folder has none.
std::vector<std::string> names_in(const Path& folder);
/// A hash that is equal on all hosts that reach the same file, and differs for a copy of it.
int64_t file_identity(const Path& path);

struct FileChange {
  enum class Kind : std::uint8_t { Create, Write, Sync, Close, MakeFolder, Rename, Remove };
  Kind kind;
  Path path;
  Path destination{};
};

/// For tests: `observer` is asked before each change, and can fail it by returning an `errno`.
void observe_file_changes(std::function<int(const FileChange&)> observer);

}  // namespace accel::detail
