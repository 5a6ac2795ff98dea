#include "formats/files.hpp"

#include <fcntl.h>
#include <libdeflate.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>

#include "base/text.hpp"

namespace accel::detail {
namespace {

using enum FileChange::Kind;

std::function<int(const FileChange&)> change_observer;

std::string reason(int error) { return std::generic_category().message(error); }

// Makes a system call that changes the file system, unless a test fails it. Retries on EINTR.
template <typename Call>
auto change(const FileChange& what, Call call) -> decltype(call()) {
  if (const int error = change_observer ? change_observer(what) : 0; error != 0) {
    errno = error;
    return -1;
  }
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

[[noreturn]] void fail_to(std::string_view action, const Path& path, int error = errno) {
  fail("cannot {} {}: {}", action, shown(path), reason(error));
}

// Falling back to an older checkpoint must not hide a wrong permission or a limit.
[[noreturn]] void fail_to_read(const Path& path, int error = errno) {
  if (error != ENOENT && error != EIO && error != EBADMSG) fail_to("read", path, error);
  throw Damage(fmt::format("cannot read {}: {}", shown(path), reason(error)));
}

}  // namespace

std::string shown(const Path& path) { return printable(path.native(), PATH_MAX); }

bool stays_inside(std::string_view name) {
  const Path path(name);
  return !name.empty() && name.find('\0') == std::string_view::npos && path.is_relative() &&
         std::ranges::none_of(
             path, [](const Path& part) { return part == ".." || part == "." || part.empty(); });
}

uint32_t checksum(std::string_view bytes, uint32_t earlier) {
  return bytes.empty() ? earlier : libdeflate_crc32(earlier, bytes.data(), bytes.size());
}

InputFile::InputFile(Path path, Keep keep)
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    : path_(std::move(path)), file_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (file_.get() < 0) fail_to_read(path_);
  struct stat status{};
  if (fstat(file_.get(), &status) != 0 || !S_ISREG(status.st_mode))
    throw Damage(fmt::format("cannot read {}: it is not a regular file", shown(path_)));
  size_ = status.st_size;
  version_ = {size_, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  if (keep == Keep::Closed) file_ = File();
}

void InputFile::require_within(int64_t offset, int64_t count) const {
  if (offset >= 0 && count >= 0 && offset <= size_ && count <= size_ - offset) return;
  throw Damage(fmt::format("cannot read {}: it ends at byte {}, so it may have been cut short",
                           shown(path_), size_));
}

void InputFile::read(int64_t offset, std::span<char> bytes) const {
  if (file_.get() < 0) {
    const InputFile again(path_);
    if (again.version_ != version_) fail("{} was replaced while it was being read", shown(path_));
    return again.read(offset, bytes);
  }
  require_within(offset, std::ssize(bytes));
  while (!bytes.empty()) {
    const ssize_t count = pread(file_.get(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_to_read(path_, count < 0 ? errno : EIO);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

std::string InputFile::read(int64_t offset, int64_t count) const {
  require_within(offset, count);
  std::string bytes(count, '\0');
  read(offset, bytes);
  return bytes;
}

void InputFile::scan(int64_t offset, int64_t count,
                     const std::function<void(std::string_view)>& take) const {
  constexpr int64_t piece_bytes = int64_t{256} << 10;
  require_within(offset, count);
  std::string piece;
  for (int64_t done = 0; done < count; done += piece_bytes) {
    piece.resize(std::min(piece_bytes, count - done));
    read(offset + done, piece);
    take(piece);
  }
}

OutputFile::OutputFile(Path path) : path_(std::move(path)) {
  const auto create = [&] {
    return open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  };
  file_ = File(change({Create, path_}, create));
  if (file_.get() < 0) fail_to("create", path_);
}

void OutputFile::write(std::string_view bytes) {
  constexpr int64_t batch_bytes = int64_t{8} << 20;
  while (!bytes.empty()) {
    const ssize_t count =
        change({Write, path_}, [&] { return ::write(file_.get(), bytes.data(), bytes.size()); });
    if (count <= 0) fail_to("write", path_, count < 0 ? errno : ENOSPC);
    written_ += count;
    bytes.remove_prefix(count);
  }
  if (written_ - submitted_ < batch_bytes) return;
  // Only a hint, so that the disk works while the next bytes are made. `finish` sees any error.
  sync_file_range(file_.get(), submitted_, written_ - submitted_, SYNC_FILE_RANGE_WRITE);
  submitted_ = written_;
}

void OutputFile::finish() {
  if (change({Sync, path_}, [&] { return fsync(file_.get()); }) < 0) fail_to("write", path_);
  if (change({Close, path_}, [&] { return close(file_.release()); }) < 0) fail_to("write", path_);
}

void write_file(const Path& path, std::string_view bytes) {
  OutputFile file(path);
  file.write(bytes);
  file.finish();
}

void make_folders(const Path& folder) {
  if (std::error_code ignored; is_directory(folder, ignored)) return;
  const Path parent = absolute(folder).parent_path();
  make_folders(parent);
  if (change({MakeFolder, folder}, [&] { return mkdir(folder.c_str(), 0777); }) < 0) {
    const int error = errno;
    if (std::error_code ignored; !is_directory(folder, ignored)) fail_to("create", folder, error);
  }
  sync_path(parent);
}

void sync_path(const Path& path) {
  const File file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (file.get() < 0) fail_to("sync", path);
  if (change({Sync, path}, [&] { return fsync(file.get()); }) == 0) return;
  // Some network file systems cannot sync a folder, and have no need to.
  if (errno != EINVAL && errno != ENOTSUP) fail_to("sync", path);
}

void rename_path(const Path& from, const Path& to) {
  if (change({Rename, from, to}, [&] { return ::rename(from.c_str(), to.c_str()); }) == 0) return;
  const int error = errno;
  fail_to(fmt::format("rename {} to", shown(from)), to, error);
}

void copy_permissions(const Path& from, const Path& to) {
  struct stat status{};
  if (stat(from.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return;
  // Some file systems have one mode for all files, and refuse any change.
  chmod(to.c_str(), status.st_mode & ACCESSPERMS);
}

void remove_path(const Path& path) {
  if (change({Remove, path}, [&] { return ::remove(path.c_str()); }) == 0) return;
  if (errno != ENOENT && errno != ENOTEMPTY) fail_to("remove", path);
}

void remove_tree(const Path& path) {
  if (std::error_code ignored; is_directory(symlink_status(path, ignored))) {
    for (const std::string& name : names_in(path)) remove_tree(path / name);
  }
  remove_path(path);
}

bool is_still_named(const File& file, const Path& path) {
  struct stat opened{};
  struct stat named{};
  return fstat(file.get(), &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

bool is_present(const Path& path) {
  struct stat status{};
  if (lstat(path.c_str(), &status) == 0) return true;
  if (errno != ENOENT && errno != ENOTDIR) fail_to("reach", path);
  return false;
}

void require_no_dangling_link(const Path& path) {
  Path reached;
  for (const Path& part : path) {
    std::error_code ignored;
    reached /= part;
    if (!is_symlink(reached, ignored) || exists(reached, ignored)) continue;
    fail("{} is a link to {}, which cannot be reached. Bring that back, or remove the link.",
         shown(reached), shown(read_symlink(reached)));
  }
}

std::vector<std::string> names_in(const Path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error); !error && entry != end(entry);
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error.value() != ENOENT) fail_to("list", folder, error.value());
  std::ranges::sort(names);
  return names;
}

// The device's number is left out, since each host gives a network file system its own.
int64_t file_identity(const Path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) fail_to_read(path);
  return static_cast<int64_t>(std::hash<std::string>()(
      fmt::format("{} {} {}", status.st_ino, status.st_ctim.tv_sec, status.st_ctim.tv_nsec)));
}

void observe_file_changes(std::function<int(const FileChange&)> observer) {
  change_observer = std::move(observer);
}

}  // namespace accel::detail
