#include "checkpoint/commit.hpp"

#include <accel/detail/codec.hpp>

#include <c10/util/ScopeExit.h>

#include "checkpoint/verdict.hpp"
#include "checkpoint/verification.hpp"

namespace accel::detail {
namespace {

// NFS remembers for a while that a name was absent, unless the folder that holds it is opened.
bool comes_into_view(const Path& path) {
  if (is_present(path)) return true;
  Path reached;
  for (const Path& part : path.parent_path()) {
    std::error_code ignored;
    const std::filesystem::directory_iterator opened(reached /= part, ignored);
  }
  return is_present(path);
}

std::vector<ListedFile> write_files(const Commit& commit, Verdict& verdict) {
  const Stage& stage = commit.destination.stage;
  std::vector<ListedFile> written;
  for (const PlannedFile& planned : commit.files) {
    const FileRecipe& recipe = planned.recipe;
    if (!planned.is_own) {
      recipe.write(nullptr);
      continue;
    }
    std::optional<OutputFile> file;
    ListedFile& listed = written.emplace_back(ListedFile{.name = recipe.name});
    verdict.attempt([&] {
      file.emplace(stage.path() / listed.name);
      stage.keep_permissions(listed.name);
    });
    const Sink sink = [&](std::string_view bytes) {
      verdict.attempt([&] {
        listed.append(bytes);
        if (file) file->write(bytes);
      });
    };
    // The ranks that help to gather must not be left waiting, and meet a recipe's error themselves.
    planned.is_gathered ? recipe.write(sink) : verdict.attempt([&] { recipe.write(sink); });
    verdict.attempt([&] {
      if (file) file->finish();
    });
  }
  return written;
}

std::vector<ListedFile> exchange_lists(Communicator& ranks, const Destination& destination,
                                       const std::vector<ListedFile>& own) {
  const auto lists = ranks.all_gather_bytes(encode(own));
  std::vector<ListedFile> all;
  std::set<std::string> names;
  for (const bool is_remote : {false, true}) {
    for (size_t rank = 0; destination.commits() && rank < lists.size(); ++rank) {
      if (is_remote != (destination.committers[rank] != destination.rank)) continue;
      for (const ListedFile& file : decode<std::vector<ListedFile>>(lists[rank])) {
        if (names.insert(file.name).second) all.emplace_back(file).is_remote = is_remote;
      }
    }
  }
  return all;
}

void seal(const Commit& commit, std::vector<ListedFile> files) {
  const Stage& stage = commit.destination.stage;
  const auto found = stage.files();
  std::set<std::string> others(found.begin(), found.end());
  for (const ListedFile& file : files) {
    if (file.is_remote) continue;
    if (others.erase(file.name) == 0 || InputFile(stage.path() / file.name).size() != file.bytes) {
      fail("{} is not as its rank wrote it", shown(stage.path() / file.name));
    }
  }
  for (const std::string& name : others) {  // A hook wrote them.
    std::erase_if(files, [&](const ListedFile& remote) { return remote.name == name; });
    files.push_back(list_file(stage.path(), name));
    stage.keep_permissions(name);
    sync_path(stage.path() / name);
  }
  stage.seal(commit.complete(stage, std::move(files)));
}

}  // namespace

Destination open_destination(const Job& job, std::string_view call, const Path& target, Disks disks,
                             const std::function<void()>& claim) {
  Communicator& ranks = *job.world;
  const std::string id = ranks.broadcast_bytes(make_stage_id(), 0);
  const auto kept =
      disks == Disks::EachNode ? published_ids(ranks, call, target) : std::vector<std::string>();
  std::shared_ptr<FolderLock> lock;
  std::optional<Stage> created;
  auto discard = c10::make_scope_exit([&] {
    if (created) created->discard();
  });
  // Returns for each rank whether the target exists on its disk.
  const auto create_if = [&](bool commits) {
    bool exists = false;
    on_all_ranks(ranks, call, [&] {
      if (!commits) return;
      if (claim) {
        claim();
      } else {
        const std::string name = fmt::format(".{}{}", target.filename().string(), lock_name);
        lock = std::make_shared<FolderLock>(target.parent_path() / name, target);
      }
      exists = is_present(target);
      created.emplace(target, id, exists).create(kept);
    });
    return ranks.all_gather_number(exists ? 1 : 0);
  };

  Destination destination{.stage = Stage(target, id, create_if(ranks.rank() == 0)[0] != 0),
                          .id = id,
                          .committers = std::vector<int64_t>(ranks.size(), 0),
                          .rank = ranks.rank()};
  std::string disk;  // Empty for rank 0's.
  on_all_ranks(ranks, call, [&] {
    if (disks == Disks::FirstOnly || comes_into_view(destination.stage.path())) return;
    if (disks == Disks::Shared) {
      fail(
          "{} is not the folder that rank 0 sees. Use one that all ranks share, or set "
          "save_on_each_node if each host has a disk of its own.",
          shown(target));
    }
    disk = fmt::format("{} {}", job.host, target.string());
  });
  if (disks == Disks::EachNode) {
    const auto all = ranks.all_gather_bytes(disk);
    for (size_t rank = 0; rank < all.size(); ++rank) {
      destination.committers[rank] = std::ranges::find(all, all[rank]) - all.begin();
    }
    const auto exists = create_if(!disk.empty() && destination.commits());
    if (!disk.empty()) destination.stage = Stage(target, id, exists[destination.committer()] != 0);
  }
  discard.release();
  destination.lock = std::move(lock);
  return destination;
}

void run_commit(Communicator& ranks, const Commit& commit) {
  const Destination& destination = commit.destination;
  const auto on_committers = [&](const std::function<void()>& work) {
    on_all_ranks(ranks, commit.call, [&] {
      if (destination.commits()) work();
    });
  };
  auto discard = c10::make_scope_exit([&] {
    if (destination.commits()) destination.stage.discard();
  });
  Verdict verdict;
  const auto written = write_files(commit, verdict);
  verdict.settle(ranks, commit.call);
  auto files = exchange_lists(ranks, destination, written);
  on_committers([&] { seal(commit, std::move(files)); });

  // Once one disk has committed, the others' stages are the rest of that checkpoint.
  if (std::ranges::max(destination.committers) > 0) discard.release();
  on_committers([&] { destination.stage.commit(); });
  on_committers([&] {
    try {
      if (commit.afterwards) commit.afterwards();
    } catch (const std::exception& error) {
      warn(fmt::format("{} is saved, but: {}", shown(destination.stage.target()),
                       without_label(error.what())));
    }
  });
}

}  // namespace accel::detail
