#include "checkpoint/storage/manifest.hpp"

#include <algorithm>

#include "base/integers.hpp"
#include "base/text.hpp"
#include "formats/json.hpp"

namespace accel::detail {
namespace {

// Every version begins with this line, so that damage is never taken for a newer version.
std::string first_line(std::string_view rest) {
  return fmt::format("{{\"crc32\": \"{:08x}\",\n", checksum(rest));
}

ListedFile read_entry(const Json& entry) {
  ListedFile file{.name = text_in(entry, "name"),
                  .bytes = count_in(entry, "bytes"),
                  .is_remote = entry.contains("remote")};
  if (!stays_inside(file.name)) throw Malformed("it lists {}", printable(file.name));
  for (const int64_t sum : counts_in(entry, "crc32")) file.checksums.push_back(sum);
  const int64_t blocks = file.bytes == 0 ? 0 : ((file.bytes - 1) / block_bytes) + 1;
  if (std::ssize(file.checksums) != blocks) {
    throw Malformed("it has too few or too many checksums for {}", printable(file.name));
  }
  return file;
}

}  // namespace

void ListedFile::append(std::string_view more) {
  while (!more.empty()) {
    if (bytes % block_bytes == 0) checksums.push_back(0);
    const auto piece = more.substr(0, block_bytes - (bytes % block_bytes));
    checksums.back() = checksum(piece, checksums.back());
    bytes += std::ssize(piece);
    more.remove_prefix(piece.size());
  }
}

const ListedFile* Manifest::find(std::string_view name) const {
  const auto found = std::ranges::find(files, name, &ListedFile::name);
  return found == files.end() ? nullptr : &*found;
}

std::string render_manifest(const Manifest& manifest) {
  std::string text =
      fmt::format(" \"version\": {},\n \"id\": \"{}\",\n", manifest.version, manifest.id);
  if (!manifest.line.empty()) text += fmt::format(" \"line\": {},\n", render_json(manifest.line));
  if (manifest.flaw != Flaw::None)
    text += fmt::format(" \"flaw\": {},\n", static_cast<int>(manifest.flaw));
  text += fmt::format(" \"layout\": \"{}\",\n \"ranks\": {},\n \"files\": [",
                      manifest.is_sharded ? "sharded" : "full", manifest.ranks);
  for (const ListedFile& file : manifest.files) {
    Json entry{{"name", file.name}, {"bytes", file.bytes}, {"crc32", file.checksums}};
    if (file.is_remote) entry["remote"] = true;
    text += fmt::format("{}\n  {}", &file == manifest.files.data() ? "" : ",", render_json(entry));
  }
  text += "\n ]}\n";
  return first_line(text) + text;
}

Manifest read_manifest(const InputFile& file) {
  return reading(file.path(), [&] {
    const std::string text = read_json_text(file, 0, file.size());
    const size_t first = std::min(text.size(), first_line("").size());
    if (!text.starts_with(first_line(std::string_view(text).substr(first)))) {
      throw Malformed("it does not match its checksum");
    }
    const Json json = parse_json(text);
    const int64_t version = count_in(json, "version");
    if (version > checkpoint_version) {
      fail("{} has format version {}, but this accel reads up to {}. Use a newer accel.",
           shown(file.path()), version, checkpoint_version);
    }
    Manifest manifest{.version = version,
                      .id = text_in(json, "id"),
                      .line = text_in(json, json.contains("line") ? "line" : "id"),
                      .is_sharded = text_in(json, "layout") == "sharded",
                      .ranks = count_in(json, "ranks")};
    if (json.contains("flaw")) {
      manifest.flaw =
          static_cast<Flaw>(std::min(count_in(json, "flaw"), static_cast<int64_t>(Flaw::NaN)));
    }
    if (manifest.id.empty() ||
        manifest.id.find_first_not_of("0123456789abcdef") != std::string::npos) {
      throw Malformed("its id is not hexadecimal");
    }
    for (const Json& entry : member(json, "files", Json::value_t::array)) {
      manifest.files.push_back(read_entry(entry));
    }
    // Each rank has a file.
    if (manifest.ranks < 1 || manifest.ranks > std::ssize(manifest.files)) {
      throw Malformed("it speaks of {} ranks", manifest.ranks);
    }
    return manifest;
  });
}

std::optional<Manifest> find_manifest(const FolderView& folder) {
  if (!folder.has(manifest_name)) return std::nullopt;
  return read_manifest(*folder.open(manifest_name));
}

std::optional<Manifest> find_intact_manifest(const FolderView& folder) try {
  return find_manifest(folder);
} catch (const Damage&) {
  return std::nullopt;
}

ListedFile list_file(const Path& folder, const std::string& name) {
  const InputFile file(folder / name);
  ListedFile listed{.name = name};
  file.scan(0, file.size(), [&](std::string_view bytes) { listed.append(bytes); });
  return listed;
}

}  // namespace accel::detail
