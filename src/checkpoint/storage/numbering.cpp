#include "checkpoint/storage/numbering.hpp"

#include <charconv>
#include <limits>

#include "checkpoint/storage/stored_checkpoint.hpp"

namespace accel::detail {
namespace {

// A checkpoint of a newer format version counts as having no manifest, so that it is not removed.
std::optional<Manifest> own_manifest(const Path& folder) try {
  return find_manifest(FolderView(folder));
} catch (const Error&) {
  return std::nullopt;
}

bool is_intact_checkpoint(const Path& folder) try {
  for (const Check& check : StoredCheckpoint(FolderView(folder)).checks()) check.run();
  return true;
} catch (const Damage&) {
  return false;
}

// The manifest goes last, so that the next call can finish the work.
void remove_checkpoint(const Path& folder, const Manifest& manifest) {
  FolderView(folder).finish();
  for (const ListedFile& file : manifest.files) {
    for (Path path = file.name; !path.empty(); path = path.parent_path())
      remove_path(folder / path);
  }
  remove_path(folder / manifest_name);
}

}  // namespace

Path checkpoints_in(const Path& project) { return project / "checkpoints"; }

Path numbered_folder(const Path& checkpoints, int64_t number) {
  return checkpoints / fmt::format("{}{}", numbered_prefix, number);
}

std::set<int64_t> numbers_in(const Path& checkpoints) {
  std::set<int64_t> numbers;
  for (const std::string& name : names_in(checkpoints)) {
    if (!name.starts_with(numbered_prefix)) continue;
    int64_t number = -1;
    std::from_chars(name.data() + numbered_prefix.size(), name.data() + name.size(), number);
    const bool has_successor = number >= 0 && number < std::numeric_limits<int64_t>::max();
    if (has_successor && numbered_folder({}, number) == name) numbers.insert(number);
  }
  return numbers;
}

void prune(const Path& checkpoints, const std::string& line, int64_t limit,
           const std::set<int64_t>& damaged) {
  const auto numbers = numbers_in(checkpoints);
  int64_t kept = 0;
  std::optional<Flaw> least;
  for (const int64_t number : std::vector(numbers.rbegin(), numbers.rend())) {
    const Path folder = numbered_folder(checkpoints, number);
    if (!is_directory(symlink_status(folder))) continue;
    const auto manifest = own_manifest(folder);
    if (manifest && manifest->line != line) continue;
    const bool counts = manifest && !damaged.contains(number);
    const bool is_best =
        counts && (!least || (manifest->flaw < *least && is_intact_checkpoint(folder)));
    if (is_best) least = manifest->flaw;
    if (is_best || kept < limit) {
      if (counts) ++kept;
      continue;
    }
    if (manifest) remove_checkpoint(folder, *manifest);
    remove_path(folder);
  }
}

}  // namespace accel::detail
