// Replacing many files of a folder atomically. docs/checkpoint-format.md has the protocol.
#pragma once

#include <memory>
#include <set>

#include "formats/files.hpp"

namespace accel::detail {

/// Makes a path absolute, with a leading "~" expanded and no separator at its end.
Path normal_folder(const Path& folder);

/// A read-only view of a folder. If a commit was interrupted, it shows that commit as finished.
class FolderView {
 public:
  /// With an `id`, it shows the folder as if the sealed stage of that id had been committed.
  explicit FolderView(Path folder, std::string_view id = {});

  [[nodiscard]] const Path& path() const { return folder_; }
  /// Whether some files do not lie under their final names yet.
  [[nodiscard]] bool is_unfinished() const { return !overlay_.empty(); }
  [[nodiscard]] bool has(std::string_view name) const;
  [[nodiscard]] Path locate(std::string_view name) const;
  [[nodiscard]] std::shared_ptr<const InputFile> open(std::string_view name) const;
  /// The names of the folder's direct entries.
  [[nodiscard]] std::set<std::string> names() const;

  /// Finishes the interrupted commit on disk. Only one process may call it.
  void finish() const;

 private:
  Path folder_;
  Path overlay_;
  std::set<std::string> obsolete_;
};

/// A hidden folder in which the next contents of `target` are put together.
class Stage {
 public:
  /// Only chooses the path: inside `target` if that exists, and else beside it.
  Stage(Path target, std::string_view id, bool target_exists);

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] const Path& target() const { return target_; }

  /// Finishes an earlier commit, removes abandoned stages other than those of `kept_ids`, and makes
  /// the folder.
  void create(std::span<const std::string> kept_ids = {}) const;
  /// All files in the stage, as paths relative to it.
  [[nodiscard]] std::vector<std::string> files() const;
  /// Gives a file in the stage the permissions of the one that it will replace.
  void keep_permissions(const std::string& name) const {
    copy_permissions(target_ / name, path_ / name);
  }
  /// Makes the stage durable, once its files are synced. The commit will remove the `obsolete`
  /// files from the target, unless it replaces them.
  void seal(std::set<std::string> obsolete) const;
  /// Publishes the files. If that is interrupted, a `FolderView` shows all old or all new ones.
  void commit() const;
  /// Removes the stage. It ignores errors, since the next `create` removes what is left.
  void discard() const noexcept;

 private:
  Path target_;
  bool is_inside_;
  Path path_;
};

/// Returns 16 random hex digits.
std::string make_stage_id();

/// Removes the stages in `parent` of new folders whose names begin with `prefix`.
void remove_stages_of(const Path& parent, std::string_view prefix);

}  // namespace accel::detail
