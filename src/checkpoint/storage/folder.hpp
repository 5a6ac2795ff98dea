// Changing many files of a folder in one step. docs/checkpoint-format.md has the protocol.
#pragma once

#include <memory>
#include <set>

#include "formats/files.hpp"

namespace accel::detail {

/// Absolute, with a leading "~" expanded and no separator at its end.
Path normal_folder(const Path& folder);

/// A folder as it is once a commit that was cut off has been finished. Changes nothing.
class FolderView {
 public:
  /// With an `id`, as it would be after the commit of that sealed stage.
  explicit FolderView(Path folder, std::string_view id = {});

  [[nodiscard]] const Path& path() const { return folder_; }
  /// Whether some files do not lie under their final names yet.
  [[nodiscard]] bool is_unfinished() const { return !overlay_.empty(); }
  [[nodiscard]] bool has(const std::string& name) const;
  [[nodiscard]] Path locate(const std::string& name) const;
  [[nodiscard]] std::shared_ptr<const InputFile> open(const std::string& name) const;
  /// Of the entries at its top.
  [[nodiscard]] std::set<std::string> names() const;

  /// Makes the folder what this view shows. Only one process may.
  void finish() const;

 private:
  Path folder_;
  Path overlay_;
  std::set<std::string> obsolete_;
};

/// A hidden folder in which the next contents of `target` are put together.
class Stage {
 public:
  /// Touches nothing. The stage lies in `target` if that exists, and else beside it.
  Stage(Path target, std::string_view id, bool target_exists);

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] const Path& target() const { return target_; }

  /// Finishes an earlier commit, removes abandoned stages other than those of `kept_ids`, and makes
  /// the folder.
  void create(std::span<const std::string> kept_ids = {}) const;
  /// The paths from the stage to the files in it.
  [[nodiscard]] std::vector<std::string> files() const;
  /// Gives a file in the stage the permissions of the one that it will replace.
  void keep_permissions(const std::string& name) const {
    copy_permissions(target_ / name, path_ / name);
  }
  /// After all files have been synced. The commit will remove the `obsolete` ones from the target,
  /// unless it replaces them.
  void seal(std::set<std::string> obsolete) const;
  /// Whenever this fails or is cut off, a `FolderView` shows all old files or all new ones.
  void commit() const;
  /// Never throws: the next `create` removes what is left.
  void discard() const noexcept;

 private:
  Path target_;
  bool is_inside_;
  Path path_;
};

/// Never the same twice.
std::string make_stage_id();

/// Removes the stages in `parent` of new folders whose names begin with `prefix`.
void remove_stages_of(const Path& parent, std::string_view prefix);

}  // namespace accel::detail
