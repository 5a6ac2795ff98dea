// Every way in which checkpoints touch the file system.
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

#include "base/report.hpp"

namespace accel::detail {

using Path = std::filesystem::path;

/// For a message.
std::string shown(const Path& path);

/// What a parser throws. `reading` turns it into `Damage` that names the file.
class Malformed : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Malformed(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

template <typename Parse>
auto reading(const Path& path, Parse parse) {
  try {
    return parse();
  } catch (const Malformed& error) {
    throw Damage(fmt::format("cannot read {}: {}", shown(path), error.what()));
  }
}

/// Whether a name that a file gave us stays inside the folder that it is joined to.
bool stays_inside(std::string_view name);

/// CRC-32, as in zip files, continued from `earlier`.
uint32_t checksum(std::string_view bytes, uint32_t earlier = 0);

/// A regular file. Any number of threads may read it.
class InputFile {
 public:
  /// `Closed` opens it anew for each read, since a process may have only so many files open. A read
  /// then throws if the file has been replaced.
  enum class Keep : std::uint8_t { Open, Closed };

  /// Throws `Damage` if it is missing, and `Error` if it may not be read.
  explicit InputFile(Path path, Keep keep = Keep::Open);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] int64_t size() const { return size_; }

  /// These throw `Damage` unless all the bytes are there.
  void read(int64_t offset, std::span<char> bytes) const;
  [[nodiscard]] std::string read(int64_t offset, int64_t count) const;
  /// In pieces that fit in the cache.
  void scan(int64_t offset, int64_t count, const std::function<void(std::string_view)>& take) const;

 private:
  void require_within(int64_t offset, int64_t count) const;

  Path path_;
  int descriptor_;
  int64_t size_ = 0;
  std::array<int64_t, 3> version_{};  // Its size, and the time of its last write.
};

/// A new file. It is durable once `finish` has returned and its folder has been synced.
class OutputFile {
 public:
  explicit OutputFile(Path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::string_view bytes);
  void finish();

 private:
  Path path_;
  int descriptor_ = -1;
  int64_t written_ = 0;
  int64_t on_its_way_ = 0;  // To the disk.
};

void write_file(const Path& path, std::string_view bytes);
/// Makes missing parents too, and syncs the folder that holds each.
void make_folders(const Path& folder);
/// Takes a file or a folder.
void sync_path(const Path& path);
void rename_path(const Path& from, const Path& to);
/// Gives `to` the permissions of `from`, if that is a file.
void copy_permissions(const Path& from, const Path& to);
/// Takes a file or an empty folder. Does nothing if it is missing or a folder that is not empty.
void remove_path(const Path& path);
/// Follows no link.
void remove_tree(const Path& path);

/// False only if it is known to be absent. Throws if that cannot be found out.
bool is_present(const Path& path);
/// Throws if the path, or a folder above it, is a link that leads nowhere.
void require_no_dangling_link(const Path& path);
/// Sorted. Empty if the folder is absent.
std::vector<std::string> names_in(const Path& folder);
/// Equal for all processes that reach the same file, and all but surely not for a copy.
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
