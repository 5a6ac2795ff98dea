#pragma once

#include "checkpoint/storage/file_names.hpp"
#include "checkpoint/storage/manifest.hpp"
#include "checkpoint/storage/weight_files.hpp"

namespace accel::detail {

/// A range of a file, and the CRC-32 that it must have.
struct Check {
  Path path;
  Range bytes;
  uint32_t checksum = 0;
  /// Set if the range is a compressed record of a zip archive.
  std::optional<int64_t> inflated_bytes{};

  /// Reads the range, and throws `Damage` if it does not match.
  void run() const;
};

/// Whether the folder has, or once had, a checkpoint from accel or Accelerate.
bool holds_checkpoint(const FolderView& folder);

/// If the file is a zip archive, appends a check for each record that has a checksum.
void add_zip_checks(const InputFile& file, std::vector<Check>& checks);

/// A folder from accel's `save_state` or Accelerate's, as this host's disk has it. Methods throw
/// `Damage` if a file that they read is missing or malformed.
class StoredCheckpoint {
 public:
  /// Throws a plain `Error` if the checkpoint has a newer format version.
  explicit StoredCheckpoint(FolderView folder);

  [[nodiscard]] const FolderView& folder() const { return folder_; }
  /// Empty for a checkpoint from Accelerate.
  [[nodiscard]] const std::optional<Manifest>& manifest() const { return manifest_; }
  [[nodiscard]] bool is_sharded() const { return manifest_ && manifest_->is_sharded; }
  /// The number of ranks that saved the checkpoint.
  [[nodiscard]] int64_t ranks() const;

  /// Whether the checkpoint has this file, perhaps on another host.
  [[nodiscard]] bool lists(const std::string& name) const { return names_.contains(name); }
  [[nodiscard]] bool is_elsewhere(const ListedFile& file) const;
  /// Counts the files `name(0)`, `name(1)` and so on, up to the first that is not listed.
  [[nodiscard]] size_t count(const std::function<std::string(size_t)>& name) const;
  [[nodiscard]] size_t models() const;
  [[nodiscard]] size_t optimizers() const;

  /// Lists the checks of the files on this disk whose names begin with one of the `stems`, by
  /// default all. A file of the wrong size throws at once.
  [[nodiscard]] std::vector<Check> checks(std::vector<std::string_view> stems = {}) const;
  [[nodiscard]] std::vector<Check> checks_of(const ListedFile& file) const;

  /// Calls `use` with a `torch.save` file's contents. `Malformed` becomes `Damage` of that file.
  template <typename Use>
  // NOLINTNEXTLINE(*-nodiscard): `use` may return nothing.
  auto read(const std::string& name, Use use) const {
    return reading(folder_.locate(name), [&] { return use(read_torch_file(name)); });
  }
  [[nodiscard]] StoredTensors model(size_t index) const;
  /// Assembles tensors from all ranks' shard files. Files on other hosts' disks leave gaps.
  [[nodiscard]] StoredTensors parts(std::string_view stem, size_t index) const;
  /// Throws, naming a file that is elsewhere, unless the tensor has these elements.
  void require_elements(const StoredTensor& tensor, Range wanted, const Shape& order) const;

 private:
  [[nodiscard]] Datum read_torch_file(const std::string& name) const;
  [[nodiscard]] std::optional<std::string> find_model(size_t index) const;

  FolderView folder_;
  std::optional<Manifest> manifest_;
  std::set<std::string> names_;
};

}  // namespace accel::detail
