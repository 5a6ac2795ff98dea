#pragma once

#include "checkpoint/storage/file_names.hpp"
#include "checkpoint/storage/manifest.hpp"
#include "checkpoint/storage/weight_files.hpp"

namespace accel::detail {

/// Some bytes of a file, and what they must add up to.
struct Check {
  Path path;
  Range bytes;
  uint32_t checksum = 0;
  /// Set if they are a compressed record of a zip archive.
  std::optional<int64_t> inflated_bytes{};

  /// Throws `Damage`.
  void run() const;
};

/// Whether the folder has, or once had, a checkpoint from accel or Accelerate.
bool holds_checkpoint(const FolderView& folder);

/// The checks that a file carries in itself: those of a zip archive's records.
std::vector<Check> own_checks(const InputFile& file);

/// A folder from accel's `save_state` or Accelerate's, as this host's disk has it. What reads
/// throws `Damage` if a file is missing or malformed.
class StoredCheckpoint {
 public:
  /// Throws a plain `Error` if it is of a newer version.
  explicit StoredCheckpoint(FolderView folder);

  [[nodiscard]] const FolderView& folder() const { return folder_; }
  /// Nothing if it is Accelerate's.
  [[nodiscard]] const std::optional<Manifest>& manifest() const { return manifest_; }
  [[nodiscard]] bool is_sharded() const { return manifest_ && manifest_->is_sharded; }
  /// That saved it.
  [[nodiscard]] int64_t ranks() const;

  /// Whether the checkpoint has this file, perhaps on another host.
  [[nodiscard]] bool lists(const std::string& name) const { return names_.contains(name); }
  [[nodiscard]] bool is_elsewhere(const ListedFile& file) const;
  /// How many of `name(0)`, `name(1)` and so on it has.
  [[nodiscard]] size_t count(const std::function<std::string(size_t)>& name) const;
  [[nodiscard]] size_t models() const;
  [[nodiscard]] size_t optimizers() const;

  /// Of the files on this disk. Their sizes are checked at once.
  [[nodiscard]] std::vector<Check> checks() const;
  [[nodiscard]] std::vector<Check> checks_of(const ListedFile& file) const;

  /// Calls `use` with the file's contents, and blames the file for what they lack.
  template <typename Use>
  // NOLINTNEXTLINE(*-nodiscard): `use` may return nothing.
  auto read(const std::string& name, Use use) const {
    return reading(folder_.locate(name), [&] { return use(read_torch_file(name)); });
  }
  [[nodiscard]] StoredTensors model(size_t index) const;
  /// Those on other hosts' disks leave gaps.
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
