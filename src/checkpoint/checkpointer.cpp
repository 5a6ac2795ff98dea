#include "checkpoint/checkpointer.hpp"

#include <accel/detail/codec.hpp>

#include <c10/util/ScopeExit.h>

#include "checkpoint/load_plan.hpp"
#include "checkpoint/save_plan.hpp"
#include "checkpoint/storage/exports.hpp"
#include "checkpoint/storage/numbering.hpp"
#include "checkpoint/verdict.hpp"
#include "checkpoint/verification.hpp"

namespace accel::detail {
namespace {

void commit_checkpoint(Communicator& ranks, Commit commit, Manifest manifest,
                       const Snapshot& snapshot) {
  on_all_ranks(ranks, commit.call, [&] { manifest.flaw = snapshot.find_flaw(); });
  const auto flaws = ranks.all_gather_number(static_cast<int64_t>(manifest.flaw));
  manifest.flaw = static_cast<Flaw>(std::ranges::max(flaws));
  commit.complete = [&](const Stage& stage, std::vector<ListedFile> files) {
    manifest.files = std::move(files);
    auto obsolete = replaced_by_checkpoint(stage.target(), manifest);
    write_file(stage.path() / manifest_name, render_manifest(manifest));
    stage.keep_permissions(std::string(manifest_name));
    return obsolete;
  };
  run_commit(ranks, commit);
}

// A link that leads nowhere may be a checkpoint on a disk that is not mounted.
bool may_hold_checkpoint(const Path& folder) {
  std::error_code ignored;
  return (is_symlink(folder, ignored) && !exists(folder, ignored)) ||
         holds_checkpoint(FolderView(folder));
}

// A copy, since a hook may remove itself.
void run_hooks(const StateHooks& hooks, const Path& folder) {
  for (const StateHook& hook : StateHooks(hooks)) hook(folder);
}

}  // namespace

Checkpointer::Checkpointer(CheckpointSettings settings, c10::Device device)
    : settings_(std::move(settings)),
      project_(normal_folder(settings_.project_dir)),
      checkpoints_(checkpoints_in(project_)),
      copies_(device) {}

void Checkpointer::begin(const TrainingState& state, std::string_view call,
                         std::string_view details) {
  state.job->world->require_same(
      fmt::format("{}, {}{}", call, state.summary(), details),
      "Prepare and register the same objects on all ranks, and pass the same arguments.");
  wait();
  state.parallel->weights.require_none_summoned(call);
  if (state.step->local_steps() > 0)
    fail("{} cannot run inside local_sgd(), where ranks' weights differ", call);
}

void Checkpointer::expect_saves(const TrainingState& state) {
  if (settings_.async_save)
    copies_.expect(
        estimate_own_bytes(state, settings_.state_dict_type != StateDictType::FULL_STATE_DICT));
}

void Checkpointer::connect_background(const Job& job) {
  if (background_world_) return;
  if (job.world->all_reduce_number(job.world->allows_threads() ? 1 : 0, ReduceOp::Min) == 0) {
    fail(
        "async_save needs MPI_THREAD_MULTIPLE. Ask for it in MPI_Init_thread(), or switch the "
        "option off.");
  }
  background_world_ = job.world->split_for_host(0);
  background_groups_.shard = split_along(*background_world_, job.state.mesh, {Axis::Shard});
  background_groups_.model = split_along(*background_world_, job.state.mesh,
                                         {Axis::Pipeline, Axis::Context, Axis::Tensor});
  const bool gathers_by_store = background_groups_.shard->crosses_hosts_by_store() ||
                                background_groups_.model->crosses_hosts_by_store();
  if (gathers_by_store && settings_.state_dict_type == StateDictType::FULL_STATE_DICT) {
    OneTimeWarning()(
        "without MPI, async_save gathers whole weights between hosts through rank 0's store, which "
        "is slow. Set state_dict_type to SHARDED_STATE_DICT, or launch with MPI.");
  }
}

std::vector<int64_t> Checkpointer::numbers(Communicator& ranks, std::string_view call,
                                           bool only_checkpoints) const {
  std::vector<int64_t> own;
  on_all_ranks(ranks, call, [&] {
    require_no_dangling_link(checkpoints_);
    for (const int64_t number : numbers_in(checkpoints_)) {
      if (!only_checkpoints || may_hold_checkpoint(numbered_folder(checkpoints_, number)))
        own.push_back(number);
    }
  });
  std::set<int64_t> all;
  for (const std::string& bytes : ranks.all_gather_bytes(encode(own))) {
    for (const int64_t number : decode<decltype(own)>(bytes)) all.insert(number);
  }
  return {all.rbegin(), all.rend()};
}

void Checkpointer::lock_project() {
  require_no_dangling_link(project_);
  if (!lock_) lock_.emplace(project_ / lock_name, project_);
}

void Checkpointer::admit_save(const TrainingState& state, std::string_view call,
                              const Path& folder) {
  Communicator& ranks = *state.job->world;
  if (unfinished_) continue_loading(state);
  on_all_ranks(ranks, call, [&] {
    state.step->require_between_updates(call);
    if (unfinished_ && (folder.empty() || normal_folder(folder) == unfinished_->folder()))
      unfinished_->require_nothing_left(call);
    // Before the next number is chosen, which another job could take otherwise.
    if (folder.empty() && ranks.rank() == 0) lock_project();
  });
}

Path Checkpointer::save(const TrainingState& state, const Path& folder, SaveStateOptions options) {
  constexpr std::string_view call = "save_state()";
  const Job& job = *state.job;
  Communicator& ranks = *job.world;
  const bool is_numbered = folder.empty();
  begin(
      state, call,
      fmt::format(", numbered={} safe_serialization={}", is_numbered, options.safe_serialization));
  admit_save(state, call, folder);
  if (settings_.async_save) connect_background(job);

  const auto taken =
      is_numbered ? numbers(ranks, call, /*only_checkpoints=*/false) : std::vector<int64_t>();
  const int64_t highest = taken.empty() ? -1 : taken.front();
  const int64_t number = std::max(next_number_, highest + 1);
  Path target = is_numbered ? numbered_folder(checkpoints_, number) : normal_folder(folder);
  const SaveLayout layout{.is_sharded = settings_.state_dict_type != StateDictType::FULL_STATE_DICT,
                          .serialization = serialization_of(options.safe_serialization),
                          .next_number = is_numbered ? number + 1 : next_number_,
                          .left_out = choose_left_out(state, settings_.save_frozen_weights)};
  std::function<void()> claim;
  if (is_numbered) {
    claim = [&] {
      lock_project();
      remove_stages_of(checkpoints_, numbered_prefix);
    };
  }
  Commit commit{
      .call = std::string(call),
      .destination = open_destination(
          job, call, target, settings_.save_on_each_node ? Disks::EachNode : Disks::Shared, claim)};
  const Destination& destination = commit.destination;
  auto discard = c10::make_scope_exit([&] {
    if (destination.commits()) destination.stage.discard();
  });
  Manifest manifest{.version = layout.leaves_weights_out() ? 2 : 1,
                    .id = destination.id,
                    .is_sharded = layout.is_sharded,
                    .ranks = ranks.size()};
  if (is_numbered) {
    // If another job has saved here in the meantime, the inherited line is that job's.
    if (line_.empty() || highest > last_seen_) line_ = destination.id;
    last_seen_ = number;
    manifest.line = line_;
    if (const auto limit = settings_.total_limit)
      commit.afterwards = std::bind_front(prune, checkpoints_, line_, *limit, damaged_);
  }

  on_all_ranks(ranks, call, [&] { run_hooks(*save_hooks, destination.stage.path()); });
  Snapshot snapshot(settings_.async_save ? background_groups_ : job.groups);
  commit.files = plan_save(state, destination, layout, snapshot);
  on_all_ranks(ranks, call, [&] {
    if (destination.commits()) snapshot.reserve_for_gathering();
    if (settings_.async_save) snapshot.copy_into(copies_);
  });
  discard.release();
  if (settings_.async_save) {
    background_.start([world = background_world_, commit = std::move(commit), manifest,
                       snapshot = std::move(snapshot)]() mutable {
      commit_checkpoint(*world, std::move(commit), manifest, snapshot);
    });
  } else {
    commit_checkpoint(ranks, std::move(commit), manifest, snapshot);
  }
  next_number_ = layout.next_number;
  return target;
}

void Checkpointer::inherit(Communicator& ranks, std::string_view call,
                           const StoredCheckpoint& checkpoint) {
  const auto& manifest = checkpoint.manifest();
  // A load from elsewhere must not depend on the project's folder.
  std::error_code ignored;
  const bool has_project = is_directory(checkpoints_, ignored);
  if (!manifest || ranks.all_reduce_number(has_project ? 1 : 0, ReduceOp::Min) == 0) return;
  const auto taken = numbers(ranks, call, /*only_checkpoints=*/false);
  bool is_newest = false;
  on_all_ranks(ranks, call, [&] {
    for (const int64_t number : taken) {
      const FolderView folder(numbered_folder(checkpoints_, number));
      if (damaged_.contains(number) || !holds_checkpoint(folder)) continue;
      is_newest = equivalent(folder.path(), checkpoint.folder().path(), ignored);
      return;
    }
  });
  if (ranks.all_reduce_number(is_newest ? 1 : 0, ReduceOp::Min) == 0) return;
  line_ = manifest->line;
  last_seen_ = taken.front();
}

void Checkpointer::load_folder(const TrainingState& state, std::string_view call,
                               const Path& folder) {
  Communicator& ranks = *state.job->world;
  on_all_ranks(ranks, call, [&] { require_no_dangling_link(folder); });
  VerifiedCheckpoint checkpoint = open_verified(ranks, call, folder);
  if (ranks.all_reduce_number(load_hooks->empty() ? 0 : 1, ReduceOp::Max) > 0) {
    // A hook looks for its files under their final names.
    on_all_ranks(ranks, call, [&] {
      if (checkpoint.readers.index == 0) checkpoint.stored.folder().finish();
    });
    on_all_ranks(ranks, call, [&] { checkpoint.stored = StoredCheckpoint(FolderView(folder)); });
  }
  std::shared_ptr<LoadPlan> plan;
  const auto make_plan = [&] {
    plan = std::make_shared<LoadPlan>(state, checkpoint.stored);
    require_unchanged(checkpoint.stored);
  };
  on_all_ranks(ranks, call, make_plan);
  try {
    on_all_ranks(ranks, call, [&] { run_hooks(*load_hooks, folder); });
    plan->apply(call);
  } catch (const Damage& damage) {
    fail("{} stopped halfway, so part of the state has changed: {}", call,
         without_label(damage.what()));
  }
  next_number_ = std::max(next_number_, plan->next_number());
  unfinished_ = plan->has_leftovers() ? plan : nullptr;
  inherit(ranks, call, checkpoint.stored);
  if (ranks.rank() == 0 && checkpoint.stored.manifest().value_or(Manifest()).flaw == Flaw::NaN) {
    warn(fmt::format("{} holds NaN. To go back to an earlier checkpoint, pass it to load_state().",
                     shown(folder)));
  }
}

void Checkpointer::continue_loading(const TrainingState& state) {
  unfinished_->load_newcomers(state);
  if (!unfinished_->has_leftovers()) unfinished_.reset();
}

void Checkpointer::finish_loading(const TrainingState& state) {
  unfinished_->load_newcomers(state);
  unfinished_->require_nothing_left("training");
  if (unfinished_->loaders_left() > 0 && state.job->world->rank() == 0) {
    warn(fmt::format("{} has the position of {} loader(s) over data that no prepared loader has",
                     shown(unfinished_->folder()), unfinished_->loaders_left()));
  }
  unfinished_.reset();
}

void Checkpointer::load(const TrainingState& state, const Path& folder) {
  constexpr std::string_view call = "load_state()";
  begin(state, call, folder.empty() ? "" : ", from a folder");
  if (!folder.empty()) return load_folder(state, call, normal_folder(folder));
  const auto found = numbers(*state.job->world, call, /*only_checkpoints=*/true);
  if (found.empty()) fail("{} found no checkpoint in {}", call, shown(checkpoints_));
  load_folder(state, call, numbered_folder(checkpoints_, found.front()));
}

bool Checkpointer::resume(const TrainingState& state) {
  constexpr std::string_view call = "resume()";
  Communicator& ranks = *state.job->world;
  begin(state, call);
  std::string reasons;
  for (const int64_t number : numbers(ranks, call, /*only_checkpoints=*/true)) {
    const Path folder = numbered_folder(checkpoints_, number);
    try {
      load_folder(state, call, folder);
      if (ranks.rank() == 0 && !reasons.empty()) {
        warn(fmt::format("resumed from {}, because no newer checkpoint is whole:{}", shown(folder),
                         reasons));
      }
      return true;
    } catch (const Damage& damage) {
      damaged_.insert(number);
      reasons += fmt::format("\n  {}", without_label(damage.what()));
    }
  }
  if (reasons.empty()) return false;
  throw Damage(
      fmt::format("{} found no whole checkpoint in {}:{}\nTo start afresh, move that folder away.",
                  call, shown(checkpoints_), reasons));
}

}  // namespace accel::detail
