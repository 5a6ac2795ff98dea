#include "checkpoint/storage/exports.hpp"

#include <algorithm>

namespace accel::detail {

StoredModel::StoredModel(const Path& path) {
  const auto add = [&](const std::vector<Check>& more) {
    checks.insert(checks.end(), more.begin(), more.end());
  };
  if (path.empty()) fail("the path of the weights is empty");
  const Path whole = normal_folder(path);
  const bool is_folder = is_directory(whole);
  const FolderView folder(is_folder ? whole : whole.parent_path());
  if (is_folder && folder.has(std::string(manifest_name))) {
    const StoredCheckpoint& stored = checkpoint.emplace(folder);
    if (stored.models() == 0) fail("the checkpoint in {} has no model", shown(path));
    for (const ListedFile& file : stored.manifest().value_or(Manifest()).files) {
      if (file.name.starts_with(SAFE_MODEL_NAME) || file.name.starts_with(MODEL_NAME))
        add(stored.checks_of(file));
    }
    tensors = stored.model(0);
    return;
  }
  const auto name = is_folder ? find_weights(folder) : whole.filename().string();
  if (!name)
    fail("{} has neither {} nor {}, nor an index of either", shown(path), SAFE_WEIGHTS_NAME,
         WEIGHTS_NAME);
  tensors = read_weights(folder, *name, [&](const InputFile& file) { add(own_checks(file)); });
}

std::set<std::string> replaced_by_export(const Path& folder, std::span<const ListedFile> files,
                                         Serialization serialization) {
  const FolderView view(folder);
  const Manifest manifest = find_whole_manifest(view).value_or(Manifest());
  std::set<std::string> replaced;
  for (const std::string& name : view.names()) {
    if (serialization == Serialization::Pickle &&
        (name == SAFE_WEIGHTS_NAME || name == SAFE_WEIGHTS_INDEX_NAME)) {
      warn(fmt::format("{} stays, and is what loading the folder will read", shown(folder / name)));
    }
    const auto fresh = std::ranges::find(files, name, &ListedFile::name);
    if (fresh == files.end() && !is_weight_file(name, serialization)) continue;
    replaced.insert(name);
    const ListedFile* listed = manifest.find(name);
    if (listed != nullptr && (fresh == files.end() || fresh->checksums != listed->checksums)) {
      fail("{} belongs to a checkpoint, which other weights would damage. Choose another folder.",
           shown(folder / name));
    }
  }
  return replaced;
}

}  // namespace accel::detail
