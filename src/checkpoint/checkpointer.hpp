#pragma once

#include <list>
#include <set>

#include "checkpoint/background_save.hpp"
#include "checkpoint/commit.hpp"
#include "checkpoint/copy_memory.hpp"
#include "checkpoint/snapshot.hpp"
#include "checkpoint/storage/stored_checkpoint.hpp"
#include "checkpoint/training_state.hpp"

namespace accel::detail {

class LoadPlan;

using StateHooks = std::list<StateHook>;

/// Saves and loads the training state, and numbers a project's checkpoints. Saves and loads are
/// collective, first wait for a save under way, and fail on all ranks or none.
class Checkpointer {
 public:
  Checkpointer(CheckpointSettings settings, c10::Device device);

  /// An empty `folder` stands for the next numbered one. Returns the folder.
  Path save(const TrainingState& state, const Path& folder, SaveStateOptions options);
  void wait() { background_.wait(); }
  /// An empty `folder` stands for the highest numbered one.
  void load(const TrainingState& state, const Path& folder);
  bool resume(const TrainingState& state);

  /// Whether the last load found state for objects that the program did not have yet.
  [[nodiscard]] bool is_loading() const { return unfinished_ != nullptr; }
  /// While `is_loading`: gives the objects that have come since their state.
  void continue_loading(const TrainingState& state);
  /// As `continue_loading`, before training. Throws if state that training needs is still left
  /// over.
  void finish_loading(const TrainingState& state);

  /// Not collective. Under `async_save`, readies the memory for a copy of this state.
  void expect_saves(const TrainingState& state);

  [[nodiscard]] const Path& project() const { return project_; }

  std::shared_ptr<StateHooks> save_hooks = std::make_shared<StateHooks>();
  std::shared_ptr<StateHooks> load_hooks = std::make_shared<StateHooks>();

 private:
  void begin(const TrainingState& state, std::string_view call, std::string_view details = {});
  void connect_background(const Job& job);
  /// The numbers of the project's checkpoints that any rank sees, from the highest down.
  std::vector<int64_t> numbers(Communicator& ranks, std::string_view call,
                               bool only_checkpoints) const;
  void lock_project();
  /// Throws if a save to `folder` would lose state now, or another job has the project.
  void admit_save(const TrainingState& state, std::string_view call, const Path& folder);
  /// Collective. Has this run continue a checkpoint's line, if that is the project's newest whole
  /// one.
  void inherit(Communicator& ranks, std::string_view call, const StoredCheckpoint& checkpoint);
  /// Throws `Damage` only while nothing has changed.
  void load_folder(const TrainingState& state, std::string_view call, const Path& folder);

  CheckpointSettings settings_;
  Path project_;
  Path checkpoints_;
  int64_t next_number_ = 0;
  std::set<int64_t> damaged_;
  /// Only checkpoints of this line are pruned. Empty until a numbered one is saved or inherited.
  std::string line_;
  /// The highest number in the project when this run last saved or inherited.
  int64_t last_seen_ = -1;
  /// Held from the first numbered save on. It outlives a save in the background.
  std::optional<FolderLock> lock_;
  std::shared_ptr<LoadPlan> unfinished_;

  /// Communicators that only a save in the background uses.
  std::shared_ptr<Communicator> background_world_;
  Groups background_groups_;
  CopyMemory copies_;
  BackgroundSave background_;
};

}  // namespace accel::detail
