// accel_manifest.json, which lists a checkpoint's files with their sizes and checksums.
#pragma once

#include <optional>

#include "checkpoint/storage/folder.hpp"

namespace accel::detail {

/// The newest version. Only a checkpoint that leaves frozen weights out has 2.
inline constexpr int64_t checkpoint_version = 2;
inline constexpr std::string_view manifest_name = "accel_manifest.json";

/// A file has a checksum per block, so that ranks can divide its verification.
inline constexpr int64_t block_bytes = int64_t{32} << 20;

struct ListedFile {
  /// Updates the size and the checksums for bytes that are appended to the file.
  void append(std::string_view more);

  std::string name;
  int64_t bytes = 0;
  std::vector<uint32_t> checksums{};
  /// Whether the file was written to another host's disk.
  bool is_remote = false;
};

/// The worst values in a checkpoint, from good to bad. A model may hold -inf by design, as a mask,
/// so a run has diverged when a checkpoint is worse than an earlier one.
enum class Flaw : std::uint8_t {
  None,
  RegisteredNaN,  ///< In a registered object. The others are in a model or an optimizer.
  MinusInfinity,
  Infinity,
  NaN,
};

struct Manifest {
  int64_t version = 1;
  /// Identifies one save. It is the same on all hosts' disks.
  std::string id{};
  /// The id of the first checkpoint of the run, which a resumed job carries on.
  std::string line{};
  Flaw flaw = Flaw::None;
  bool is_sharded = false;
  int64_t ranks = 1;
  std::vector<ListedFile> files{};

  [[nodiscard]] const ListedFile* find(std::string_view name) const;
};

std::string render_manifest(const Manifest& manifest);

/// Throws `Damage` if the manifest is damaged, and a plain `Error` if its version is newer.
Manifest read_manifest(const InputFile& file);
/// Reads a folder's manifest, if it has one. Throws as `read_manifest` does.
std::optional<Manifest> find_manifest(const FolderView& folder);
/// Reads a folder's manifest, if it has one that is not damaged.
std::optional<Manifest> find_intact_manifest(const FolderView& folder);

/// Reads a file to compute its size and checksums.
ListedFile list_file(const Path& folder, const std::string& name);

}  // namespace accel::detail
