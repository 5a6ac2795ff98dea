#include "checkpoint/storage/exports.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "formats/state_dicts.hpp"

namespace accel::detail {
namespace {

uint32_t checksum_of_values(const StoredTensor& tensor) {
  uint32_t sum = 0;
  tensor.stream([&](std::string_view bytes) { sum = checksum(bytes, sum); });
  return sum;
}

bool have_same_weights(const Path& first, const Path& second) try {
  return std::ranges::equal(StoredModel(first).tensors, StoredModel(second).tensors,
                            [](const auto& one, const auto& other) {
                              return one.first == other.first &&
                                     checksum_of_values(*one.second) ==
                                         checksum_of_values(*other.second);
                            });
} catch (const Error&) {
  return false;
}

bool has_contents(const FolderView& folder, const ListedFile& file) {
  const Path path = folder.locate(file.name);
  return is_regular_file(path) && InputFile(path).size() == file.bytes &&
         list_file(path.parent_path(), path.filename()).checksums == file.checksums;
}

}  // namespace

StoredModel::StoredModel(const Path& path, std::string_view entry) {
  if (path.empty()) fail("the path of the weights is empty");
  const Path whole = normal_folder(path);
  const bool is_folder = is_directory(whole);
  const FolderView folder(is_folder ? whole : whole.parent_path());
  if (is_folder && folder.has(manifest_name)) {
    const StoredCheckpoint& stored = checkpoint.emplace(folder);
    if (stored.models() == 0) fail("the checkpoint in {} has no model", shown(path));
    checks = stored.checks({SAFE_MODEL_NAME, MODEL_NAME});
    tensors = entry.empty() ? stored.model(0) : tensors_below(stored.model(0), entry);
  } else {
    tensors = read_weights(
        folder, is_folder ? choose_weights(folder) : whole.filename().string(),
        [&](const InputFile& file) { add_zip_checks(file, checks); }, entry);
  }
  if (!entry.empty() && tensors.empty())
    fail("{} has no tensor below the entry '{}'", shown(path), printable(entry));
}

std::set<std::string> replaced_by_export(const Stage& stage, std::span<const ListedFile> files,
                                         Serialization serialization) {
  const Path& folder = stage.target();
  const FolderView view(folder);
  const bool has_checkpoint =
      view.has(manifest_name) || view.has(state_file) || view.has(generator_file(0));
  const Manifest manifest = find_intact_manifest(view).value_or(Manifest());
  std::set<std::string> replaced;
  std::optional<std::string> preferred;
  for (const std::string& name : view.names()) {
    if (serialization == Serialization::Pickle &&
        (name == SAFE_WEIGHTS_NAME || name == SAFE_WEIGHTS_INDEX_NAME)) {
      preferred = name;
    }
    const auto fresh = std::ranges::find(files, name, &ListedFile::name);
    if (fresh == files.end() && !is_weight_file(name, serialization)) continue;
    replaced.insert(name);
    // Accelerate's checkpoints have no list of their files.
    const bool belongs =
        has_checkpoint && (manifest.files.empty() || manifest.find(name) != nullptr);
    if (belongs && (fresh == files.end() || !has_contents(view, *fresh))) {
      fail("{} belongs to a checkpoint, which other weights would damage. Choose another folder.",
           shown(folder / name));
    }
  }
  if ((has_checkpoint || preferred) && !have_same_weights(folder, stage.path())) {
    fail(
        "{} holds {} with other weights, which a load would take in place of these. Choose "
        "another folder.",
        shown(folder), has_checkpoint ? "a checkpoint" : preferred.value_or(""));
  }
  return replaced;
}

std::set<std::string> replaced_by_checkpoint(const Path& target, const Manifest& next) {
  const FolderView view(target);
  const auto earlier = find_intact_manifest(view);
  std::set<std::string> replaced;
  if (earlier) {
    if (next.flaw > std::max(earlier->flaw, Flaw::RegisteredNaN)) {
      fail(
          "the model or its optimizer now holds {}, so the good checkpoint in {} is not "
          "overwritten. To keep this state too, save it to another folder.",
          next.flaw == Flaw::NaN ? "NaN" : "infinite values", shown(target));
    }
    for (const ListedFile& file : earlier->files) replaced.insert(file.name);
  } else if (view.has(manifest_name)) {
    fail(
        "{} is damaged, so the files beside it cannot be told from others. Remove that "
        "checkpoint, or choose another folder.",
        shown(target / manifest_name));
  }
  for (const ListedFile& file : next.files) {
    if (file.is_remote || replaced.contains(file.name) || !view.has(file.name)) continue;
    if (has_contents(view, file)) continue;
    fail(
        "{} is no part of a checkpoint that accel saved, so it is not overwritten. Move it away, "
        "or choose another folder.",
        shown(target / file.name));
  }
  return replaced;
}

}  // namespace accel::detail
