#pragma once

#include <deque>

#include "checkpoint/frozen_weights.hpp"
#include "checkpoint/state/progress.hpp"
#include "checkpoint/state/weights.hpp"
#include "checkpoint/training_state.hpp"

namespace accel::detail {

/// What loading a checkpoint would change on this rank. State for objects that the program does not
/// have yet is left over, and given to those that come later, in their order.
class LoadPlan {
 public:
  /// Changes nothing and does not communicate. Throws `Damage` if a file is missing or malformed,
  /// and `Error` if the checkpoint does not fit the program. `state` must last until `apply`.
  LoadPlan(const TrainingState& state, StoredCheckpoint checkpoint);

  /// Collective.
  void apply(std::string_view call);

  [[nodiscard]] bool has_leftovers() const;
  /// After `apply`. Loads what was prepared, registered or added to an optimizer since. Collective
  /// if a loader is among that.
  void load_newcomers(const TrainingState& state);
  /// Throws if state is left over without which `action` would go on as another run.
  void require_nothing_left(std::string_view action) const;

  [[nodiscard]] size_t loaders_left() const { return left_.loaders.size(); }
  [[nodiscard]] const Path& folder() const { return checkpoint_.folder().path(); }
  [[nodiscard]] int64_t next_number() const { return next_number_; }

 private:
  /// An optimizer that has only its first parameter groups so far.
  struct ShortOptimizer {
    std::weak_ptr<ManagedOptimizer> optimizer;
    size_t index = 0;
    size_t saved_groups = 0;
    /// The learning rates of the groups that it has, as they were loaded.
    std::vector<std::optional<double>> rates;
  };
  /// The indices of the files that no object has taken, and the objects that have taken one.
  struct Leftovers {
    std::deque<size_t> optimizers, schedulers, loaders, objects;
    std::vector<ShortOptimizer> short_optimizers;
    std::set<std::weak_ptr<void>, std::owner_less<>> served;
  };

  [[nodiscard]] std::string subject(const std::string& file, std::string_view what) const;
  /// Returns the indices of the saved objects of one kind. Throws if the program has more.
  [[nodiscard]] std::deque<size_t> require_saved(std::string_view kind, size_t saved,
                                                 size_t prepared,
                                                 const std::string& first_absent) const;
  /// Calls `add` with each object that has no file yet and the next index, while there is one.
  template <typename Object, typename Add>
  void serve(const std::vector<std::shared_ptr<Object>>& objects, std::deque<size_t>& left,
             Add add);
  void read_extras();
  /// Whether ranks saved different values under `key`, and their number has changed.
  [[nodiscard]] bool needs_dividing(const std::string& key) const;
  /// Calls `use` with what `rank` saved under `key`, or with null if that was the common value.
  void read_own(int64_t rank, const std::string& key,
                const std::function<void(const Datum*)>& use) const;
  void add_weights(std::vector<StateTensor> tensors, const StoredTensors& stored,
                   const std::string& mismatch);
  void add_models();
  void add_mean_buffers(size_t index, const StoredTensors& common);
  void add_optimizers();
  void add_optimizer(const std::shared_ptr<ManagedOptimizer>& managed, size_t index);
  void add_late_groups(const ShortOptimizer& waiting, ManagedOptimizer& managed);
  void add_optimizer_state(ManagedOptimizer& managed, size_t index, const Datum& saved);
  void add_other_optimizer(const std::string& file, ManagedOptimizer& managed, const Datum& saved);
  void add_schedulers();
  void add_loader(Loader& loader, size_t index);
  void add_late_loader(Loader& loader);
  void add_objects();
  void add_progress();
  void give_warnings() const;
  void forget_changes();

  const TrainingState* state_;
  StoredCheckpoint checkpoint_;
  Leftovers left_;
  bool is_applied_ = false;
  /// What only this rank saved.
  Datum own_ = Datum::dict();
  std::set<std::string> differing_;
  std::vector<StoredTensors> loose_weights_;
  std::vector<FrozenChecksums> left_out_;
  int64_t windows_ = 0;
  int64_t next_number_ = 0;
  std::vector<std::string> warnings_;
  /// These run the program's code, which may still refuse what it is given, so they go first.
  std::vector<Change> early_changes_;
  std::vector<WeightLoad> weights_;
  std::vector<Change> changes_;
};

template <typename Object, typename Add>
void LoadPlan::serve(const std::vector<std::shared_ptr<Object>>& objects, std::deque<size_t>& left,
                     Add add) {
  for (const auto& object : objects) {
    if (left.empty() || !left_.served.insert(object).second) continue;
    add(object, left.front());
    left.pop_front();
  }
}

}  // namespace accel::detail
