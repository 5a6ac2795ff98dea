#include "checkpoint/storage/folder.hpp"

#include <algorithm>
#include <random>

#include "base/home.hpp"
#include "base/text.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view stage_mark = ".accel-stage-";
constexpr std::string_view committed = ".accel-commit";
// A file that lists the obsolete names, each followed by a null character.
constexpr std::string_view obsolete_list = ".accel-obsolete";

std::set<std::string> read_obsolete(const Path& stage) {
  std::set<std::string> names;
  if (!is_present(stage / obsolete_list)) return names;
  const InputFile file(stage / obsolete_list);
  const std::string list = file.read(0, file.size());
  for (size_t begin = 0, end = 0; (end = list.find('\0', begin)) != std::string::npos;
       begin = end + 1) {
    const std::string name = list.substr(begin, end - begin);
    if (stays_inside(name)) names.insert(name);
  }
  return names;
}

// Calls `on_folder` for each folder after everything in it.
void walk(const Path& root, const Path& inner, const std::function<void(const Path&)>& on_file,
          const std::function<void(const Path&)>& on_folder) {
  for (const std::string& name : names_in(root / inner)) {
    if (is_directory(symlink_status(root / inner / name))) {
      walk(root, inner / name, on_file, on_folder);
    } else if (name != obsolete_list) {
      on_file(inner / name);
    }
  }
  if (on_folder) on_folder(inner);
}

// Every step may be repeated.
void finish_commit(const Path& target) {
  const Path source = target / committed;
  if (!is_present(source)) return;
  sync_path(target);  // The commit must be durable before the first old file goes.
  for (const std::string& name : read_obsolete(source)) remove_path(target / name);
  walk(
      source, {},
      [&](const Path& file) {
        make_folders((target / file).parent_path());
        rename_path(source / file, target / file);
      },
      [&](const Path& folder) {
        make_folders(normal_folder(target / folder));
        sync_path(normal_folder(target / folder));
      });
  remove_tree(source);
  sync_path(target);
}

}  // namespace

Path normal_folder(const Path& folder) {
  // "link/.." is not the folder that holds the link, so only the file system can resolve it.
  const bool climbs = std::ranges::count(folder, Path("..")) > 0;
  const Path whole = absolute(folder.empty() ? Path(".") : expand_home(folder));
  const Path path = climbs ? weakly_canonical(whole) : whole.lexically_normal();
  return path.has_filename() ? path : path.parent_path();
}

FolderView::FolderView(Path folder, std::string_view id) : folder_(std::move(folder)) {
  const Path overlay = id.empty() ? folder_ / committed : Stage(folder_, id, true).path();
  if (!is_present(overlay)) return;
  overlay_ = overlay;
  obsolete_ = read_obsolete(overlay_);
}

Path FolderView::locate(std::string_view name) const {
  return is_unfinished() && is_present(overlay_ / name) ? overlay_ / name : folder_ / name;
}

bool FolderView::has(std::string_view name) const {
  return !obsolete_.contains(std::string(name)) && is_present(locate(name));
}

std::shared_ptr<const InputFile> FolderView::open(std::string_view name) const {
  return std::make_shared<InputFile>(locate(name));
}

std::set<std::string> FolderView::names() const {
  std::set<std::string> names;
  for (const Path& folder : {folder_, is_unfinished() ? overlay_ : folder_}) {
    for (const std::string& name : names_in(folder)) {
      if (!obsolete_.contains(name)) names.insert(name);
    }
  }
  return names;
}

void FolderView::finish() const {
  if (is_unfinished() && overlay_.filename() != committed) {
    rename_path(overlay_, folder_ / committed);
  }
  finish_commit(folder_);
}

Stage::Stage(Path target, std::string_view id, bool target_exists)
    : target_(std::move(target)),
      is_inside_(target_exists),
      path_(is_inside_ ? target_ / fmt::format("{}{}", stage_mark, id)
                       : target_.parent_path() /
                             fmt::format(".{}{}{}", target_.filename().string(), stage_mark, id)) {}

void Stage::create(std::span<const std::string> kept_ids) const {
  if (is_inside_ && !is_directory(target_)) fail("{} is not a folder", shown(target_));
  if (is_inside_) finish_commit(target_);
  const Path parent = path_.parent_path();
  const std::string prefix = Stage(target_, "", is_inside_).path().filename();
  for (const std::string& name : names_in(parent)) {
    if (name.starts_with(prefix) && std::ranges::count(kept_ids, name.substr(prefix.size())) == 0) {
      remove_tree(parent / name);
    }
  }
  make_folders(path_);
}

std::vector<std::string> Stage::files() const {
  std::vector<std::string> files;
  walk(path_, {}, [&](const Path& file) { files.push_back(file); }, nullptr);
  return files;
}

void Stage::seal(std::set<std::string> obsolete) const {
  for (const std::string& name : files()) {
    obsolete.erase(name);
    if (is_inside_ && is_directory(symlink_status(target_ / name))) {
      fail("cannot write {}, because a folder has that name", shown(target_ / name));
    }
  }
  std::string list;
  for (const std::string& name : obsolete) list += name + '\0';
  if (is_inside_ && !list.empty()) write_file(path_ / obsolete_list, list);
  walk(
      path_, {}, [](const Path& /*file*/) {},
      [&](const Path& folder) { sync_path(normal_folder(path_ / folder)); });
}

void Stage::commit() const {
  rename_path(path_, is_inside_ ? target_ / committed : target_);
  is_inside_ ? finish_commit(target_) : sync_path(target_.parent_path());
}

void Stage::discard() const noexcept try {
  remove_tree(path_);
} catch (const std::exception&) {  // NOLINT(*-empty-catch): the caller reports the first error.
}

std::string make_stage_id() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

void remove_stages_of(const Path& parent, std::string_view prefix) {
  for (const std::string& name : names_in(parent)) {
    if (name.starts_with(fmt::format(".{}", prefix)) &&
        name.find(stage_mark) != std::string::npos) {
      remove_tree(parent / name);
    }
  }
}

}  // namespace accel::detail
