#include "checkpoint/storage/stored_checkpoint.hpp"

#include <algorithm>

#include "formats/safetensors.hpp"
#include "formats/torch_file.hpp"
#include "formats/zip.hpp"

namespace accel::detail {

void Check::run() const {
  if (inflated_bytes) {
    read_zip_record(InputFile(path), {bytes, checksum, inflated_bytes});
    return;
  }
  uint32_t found = 0;
  InputFile(path).scan(bytes.begin, bytes.size(),
                       [&](std::string_view piece) { found = detail::checksum(piece, found); });
  if (found == checksum) return;
  throw Damage(fmt::format("{} is damaged: its bytes {} to {} do not match their checksum",
                           shown(path), bytes.begin, bytes.end));
}

bool holds_checkpoint(const FolderView& folder) {
  return folder.has(manifest_name) || folder.has(state_file) || folder.has(generator_file(0)) ||
         folder.has(indexed_file(OPTIMIZER_NAME, 0)) || folder.has(WEIGHTS_NAME) ||
         folder.has(SAFE_WEIGHTS_NAME) || folder.has(indexed_file(FSDP_MODEL_NAME, 0));
}

void add_zip_checks(const InputFile& file, std::vector<Check>& checks) {
  if (!is_zip(file)) return;
  for (const auto& [name, record] : reading(file.path(), [&] { return read_zip(file); })) {
    if (record.checksum != 0 || record.inflated_bytes)
      checks.push_back({file.path(), record.bytes, record.checksum, record.inflated_bytes});
  }
}

StoredCheckpoint::StoredCheckpoint(FolderView folder)
    : folder_(std::move(folder)), manifest_(find_manifest(folder_)) {
  if (manifest_) {
    for (const ListedFile& file : manifest_->files) names_.insert(file.name);
  } else if (folder_.has(state_file)) {
    throw Damage(fmt::format("{} is missing", shown(folder_.path() / manifest_name)));
  } else if (!holds_checkpoint(folder_)) {
    throw Damage(fmt::format("there is no checkpoint in {}", shown(folder_.path())));
  } else {
    names_ = folder_.names();
  }
}

int64_t StoredCheckpoint::ranks() const {
  if (manifest_) return manifest_->ranks;
  return static_cast<int64_t>(
      count([](size_t rank) { return generator_file(static_cast<int64_t>(rank)); }));
}

bool StoredCheckpoint::is_elsewhere(const ListedFile& file) const {
  return file.is_remote && !folder_.has(file.name);
}

size_t StoredCheckpoint::count(const std::function<std::string(size_t)>& name) const {
  size_t found = 0;
  while (lists(name(found))) ++found;
  return found;
}

std::optional<std::string> StoredCheckpoint::find_model(size_t index) const {
  for (const auto& name :
       {model_file(index, Serialization::Safetensors), model_file(index, Serialization::Pickle),
        indexed_file(FSDP_MODEL_NAME, index)}) {
    if (lists(name)) return name;
  }
  return std::nullopt;
}

size_t StoredCheckpoint::models() const {
  if (!manifest_ && !find_model(0) && lists(fmt::format("{}_0", FSDP_MODEL_NAME))) {
    fail(
        "{} is in the format of torch.distributed.checkpoint, which accel does not read. Save it "
        "with FULL_STATE_DICT, or use `accelerate merge-weights`.",
        shown(folder_.path()));
  }
  return count([&](size_t index) {
    return is_sharded() ? parts_file(FSDP_MODEL_NAME, index, 0) : find_model(index).value_or("");
  });
}

size_t StoredCheckpoint::optimizers() const {
  return count([&](size_t index) { return indexed_file(OPTIMIZER_NAME, index); });
}

std::vector<Check> StoredCheckpoint::checks_of(const ListedFile& file) const {
  std::vector<Check> checks;
  if (is_elsewhere(file)) return checks;
  const auto opened = folder_.open(file.name);
  if (opened->size() != file.bytes) {
    throw Damage(fmt::format("{} is damaged: it has {} bytes, but was saved with {}",
                             shown(opened->path()), opened->size(), file.bytes));
  }
  for (const uint32_t sum : file.checksums) {
    const int64_t begin = std::ssize(checks) * block_bytes;
    checks.push_back({opened->path(), {begin, std::min(begin + block_bytes, file.bytes)}, sum});
  }
  return checks;
}

std::vector<Check> StoredCheckpoint::checks(std::vector<std::string_view> stems) const {
  // Without a manifest, only its name tells that a file belongs to the checkpoint.
  if (stems.empty() && !manifest_)
    stems = {MODEL_NAME,     OPTIMIZER_NAME, SCHEDULER_NAME,
             RNG_STATE_NAME, SCALER_NAME,    "custom_checkpoint_"};
  const auto is_wanted = [&](const std::string& name) {
    return stems.empty() ||
           std::ranges::any_of(stems, [&](auto stem) { return name.starts_with(stem); });
  };
  std::vector<Check> checks;
  if (manifest_) {
    for (const ListedFile& file : manifest_->files) {
      if (is_wanted(file.name)) std::ranges::move(checks_of(file), std::back_inserter(checks));
    }
    return checks;
  }
  for (const std::string& name : names_) {
    if (is_wanted(name) && is_regular_file(folder_.locate(name)))
      add_zip_checks(*folder_.open(name), checks);
  }
  return checks;
}

Datum StoredCheckpoint::read_torch_file(const std::string& name) const {
  Datum datum = detail::read_torch_file(
      folder_.open(name), manifest_ ? file_limits::own_pickle_values : file_limits::pickle_values);
  if (!manifest_) require_proportionate(datum);
  return datum;
}

StoredTensors StoredCheckpoint::model(size_t index) const {
  if (is_sharded()) return parts(FSDP_MODEL_NAME, index);
  return read_weights(folder_,
                      find_model(index).value_or(model_file(index, Serialization::Safetensors)));
}

StoredTensors StoredCheckpoint::parts(std::string_view stem, size_t index) const {
  constexpr int64_t most_open_files = 64;
  const auto keeping = ranks() > most_open_files ? InputFile::Keep::Closed : InputFile::Keep::Open;
  std::set<std::string> elsewhere;
  for (const ListedFile& file : manifest_.value_or(Manifest()).files) {
    if (is_elsewhere(file)) elsewhere.insert(file.name);
  }
  std::vector<std::shared_ptr<const InputFile>> files;
  for (int64_t rank = 0; rank < ranks(); ++rank) {
    const std::string name = parts_file(stem, index, rank);
    if (!elsewhere.contains(name))
      files.push_back(std::make_shared<InputFile>(folder_.locate(name), keeping));
  }
  return read_parts(files);
}

void StoredCheckpoint::require_elements(const StoredTensor& tensor, Range wanted,
                                        const Shape& order) const {
  if (tensor.has(wanted, order)) return;
  for (const ListedFile& file : manifest_.value_or(Manifest()).files) {
    if (!is_elsewhere(file)) continue;
    fail(
        "{} lacks files that were saved on other hosts' disks, such as {}. Copy them into it, or "
        "load it on the ranks and with the sharding that saved it.",
        shown(folder_.path()), shown(file.name));
  }
  throw Damage(fmt::format("no file in {} holds all of a tensor, {}", shown(folder_.path()),
                           tensor.describe()));
}

}  // namespace accel::detail
