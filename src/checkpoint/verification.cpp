#include "checkpoint/verification.hpp"

#include "checkpoint/verdict.hpp"

namespace accel::detail {
namespace {

std::string id_in(const FolderView& folder) {
  return find_intact_manifest(folder).value_or(Manifest()).id;
}

// Prefers a stage that this disk has not committed, if another disk has published its id.
FolderView catch_up(const Path& folder, const std::vector<std::string>& ids) {
  for (const std::string& id : std::set(ids.begin(), ids.end())) {
    if (id.empty()) continue;
    if (FolderView staged(folder, id); staged.is_unfinished()) return staged;
  }
  return FolderView(folder);
}

}  // namespace

Readers::Readers(Communicator& ranks, std::string_view call, const Path& file) {
  int64_t own = 0;
  on_all_ranks(ranks, call, [&] { own = file_identity(file); });
  const auto all = ranks.all_gather_number(own);
  count = std::ranges::count(all, own);
  index = std::count(all.begin(), all.begin() + ranks.rank(), own);
}

void run_checks(Communicator& ranks, std::string_view call, const Readers& readers,
                const std::function<std::vector<Check>()>& list) {
  on_all_ranks(ranks, call, [&] {
    std::vector<int64_t> loads(readers.count);
    for (const Check& check : list()) {
      const auto least = std::ranges::min_element(loads);
      *least += check.bytes.size();
      if (least - loads.begin() == readers.index) check.run();
    }
  });
}

std::vector<std::string> published_ids(Communicator& ranks, std::string_view call,
                                       const Path& folder) {
  std::string id;
  on_all_ranks(ranks, call, [&] { id = id_in(FolderView(folder)); });
  return ranks.all_gather_bytes(id);
}

VerifiedCheckpoint open_verified(Communicator& ranks, std::string_view call, const Path& folder) {
  const auto published = published_ids(ranks, call, folder);
  std::vector<StoredCheckpoint> opened;
  on_all_ranks(ranks, call, [&] { opened.emplace_back(catch_up(folder, published)); });
  StoredCheckpoint& stored = opened.front();
  const auto ids = ranks.all_gather_bytes(stored.manifest().value_or(Manifest()).id);
  if (const auto other =
          std::ranges::find_if(ids, [&](const auto& seen) { return seen != ids[0]; });
      other != ids.end()) {
    throw Damage(fmt::format("{} holds different checkpoints for ranks 0 and {}", shown(folder),
                             other - ids.begin()));
  }
  const Readers readers(ranks, call,
                        stored.manifest() ? stored.folder().locate(manifest_name) : folder);
  run_checks(ranks, call, readers, [&] { return stored.checks(); });
  return {.stored = std::move(stored), .readers = readers};
}

void require_unchanged(const StoredCheckpoint& checkpoint) {
  const auto& manifest = checkpoint.manifest();
  if (!manifest || checkpoint.folder().is_unfinished()) return;
  if (id_in(FolderView(checkpoint.folder().path())) == manifest->id) return;
  fail("{} was replaced while it was being read", shown(checkpoint.folder().path()));
}

}  // namespace accel::detail
