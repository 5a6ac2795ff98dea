#pragma once

#include <ATen/core/Tensor.h>
#include <torch/optim/optimizer.h>

#include <atomic>
#include <memory>
#include <optional>
#include <span>

#include "base/report.hpp"
#include "comm/communicator.hpp"
#include "config/settings.hpp"
#include "parallel/data/compression.hpp"
#include "parallel/parallelism.hpp"
#include "rewrite/sync_batch_norm.hpp"
#include "training/accumulation.hpp"
#include "training/join.hpp"
#include "training/loss_scaling.hpp"
#include "training/replica_check.hpp"
#include "training/update_log.hpp"

namespace accel::detail {

/// Takes gradients from `backward` to the point where they are averaged over all ranks, and tells
/// optimizers and schedulers when that is. Its calls are collective wherever they close a window.
class TrainingStep {
 public:
  /// `parallel` must outlive it.
  TrainingStep(Parallelism& parallel, const Settings& settings);

  /// Called before each backward, and each step of an optimizer or scheduler.
  std::function<void()> before_training = [] {};

  [[nodiscard]] const Job& job() const { return weights_.job(); }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const Window& window() const { return accumulation_.window(); }
  [[nodiscard]] Accumulation& accumulation() { return accumulation_; }

  [[nodiscard]] LossScaling& scaling() { return scaling_; }
  [[nodiscard]] PowerSgdStates& compression() { return *compression_; }
  [[nodiscard]] const std::shared_ptr<BatchGroup>& batch_group() const { return batch_group_; }

  [[nodiscard]] UpdateLog& updates() { return updates_; }
  void record_update(torch::optim::Optimizer& optimizer, bool was_applied);

  /// Updates between two averagings of the weights, or 0 outside local SGD.
  [[nodiscard]] int64_t local_steps() const { return local_steps_; }
  void set_local_steps(int64_t steps);

  /// Sets the running `join_uneven_inputs`, or null.
  void set_join(Join* join);
  [[nodiscard]] bool is_joining() const { return join_ != nullptr; }
  /// Collective while joining, and otherwise does nothing. Returns the call as agreed.
  TrainingCall announce(TrainingCall call);
  /// The indices in `WeightStore::all()` of the matching weights.
  std::vector<int64_t> weight_indices_if(c10::function_ref<bool(const Weight&)> matches);

  /// A number for an optimizer or scheduler, which is the same on all ranks and never 0.
  int64_t make_serial() { return ++serials_; }

  /// Notes that a model has reached `accel::checkpoint`. Any thread may call it.
  void note_marked_region() { has_marked_region_ = true; }
  /// Collective. Forgets the window and all gradients, after ranks failed at different points.
  void start_afresh();
  /// Collective. As `start_afresh`, after loading a checkpoint that had closed so many windows.
  void resume_after(int64_t closed_windows);
  /// Whether this rank has gradients that no update has used yet.
  [[nodiscard]] bool awaits_update();
  /// Throws if there are gradients that an update has yet to use.
  void require_between_updates(std::string_view call);

  void enter_micro_batch(const BatchInHand& batch);
  void leave_micro_batch() { in_micro_batch_ = false; }
  [[nodiscard]] bool in_micro_batch() const { return in_micro_batch_; }
  void enter_no_sync();
  void leave_no_sync() { --no_sync_depth_; }

  /// Uses a weight's averaged gradient, which is then freed. It is called only if nothing else
  /// needs the gradients.
  using WeightUpdate = std::function<void(const at::Tensor&)>;
  void backward(const at::Tensor& loss, std::optional<double> weight, bool retain_graph,
                const BatchInHand& batch, const WeightUpdate& update = nullptr);

  /// As `backward`, for a loss whose backward comes in micro-batches. `work` gets the loss's
  /// factor, and runs each part through `run_part`. With `has_stages`, each rank runs only its own
  /// stages.
  void backward_in_parts(std::optional<double> weight, const BatchInHand& batch, bool has_stages,
                         const std::function<void(double)>& work);
  void run_part(const std::function<void()>& backward);
  void run_backward(const at::Tensor& loss, double factor, bool retain_graph);

  /// Reduces what `backward` has not: gradients made under `no_sync`, by a plain `loss.backward()`
  /// or by assignment. The window must be due to close.
  void finish_gradients();
  /// As `finish_gradients()`, for an optimizer that last stepped at reduction number `last_seen`,
  /// which it updates. If nothing was reduced since then, the program has written the gradients
  /// itself.
  void finish_gradients(int64_t& last_seen);

  /// Collective. The `require_same` that opens an update. Returns whether all ranks have passed the
  /// same `fingerprint`.
  bool agree_on_update(std::string_view operation, std::string_view remedy, int64_t fingerprint);
  /// Collective, after that. Throws if the ranks have stopped training one model.
  void check_before_update();
  void check_after_update();
  /// Collective. Compares the ranks' weights before a save, and averages their buffers.
  void check_before_save(std::string_view call);
  /// Collective, under local SGD. Averages these weights, and all buffers.
  void average_models(const WeightList& weights);

  /// A loss that `backward` was given, and what it was multiplied by before the ranks' average.
  struct WeightedLoss {
    at::Tensor loss;
    double factor = 1;
  };
  /// Runs an optimizer's closure, each of whose `backward` calls is averaged at once.
  std::vector<WeightedLoss> run_closure(const std::function<void()>& closure);
  /// Whether a loss is averaged with others, so that its weight matters.
  [[nodiscard]] bool averages_losses() const;

  /// Counts windows that have closed.
  [[nodiscard]] int64_t closed_windows() const { return closed_windows_; }
  /// Counts windows that have closed in this process, without those of a loaded checkpoint.
  [[nodiscard]] int64_t own_windows() const { return own_windows_; }

 private:
  [[nodiscard]] Window::Ranks exchanges();
  [[nodiscard]] LossWeight weight_of(const at::Tensor& loss, std::optional<double> given,
                                     const BatchInHand& batch) const;
  /// Gets the window ready, and returns what the loss is multiplied by.
  double open_backward(const at::Tensor& loss, std::optional<double> weight,
                       const BatchInHand& batch);
  void begin_micro_batch_if_due(const at::Tensor& loss, const BatchInHand& batch);
  /// If `backward` throws, drops the window.
  void guard(const std::function<void()>& backward);
  void warn_if_no_region_is_marked();
  void count_window();
  /// Collective, unless the settings rule it out.
  bool can_update_in_backward(double factor);
  void update_in_backward(const std::function<void()>& backward, const WeightUpdate& update);
  void reduce(const std::function<void()>& backward);

  Settings settings_;
  WeightStore& weights_;
  DataParallel& data_;
  Models& models_;
  Accumulation accumulation_;
  ReplicaCheck replica_check_;
  LossScaling scaling_;
  std::shared_ptr<PowerSgdStates> compression_ = std::make_shared<PowerSgdStates>();
  std::shared_ptr<BatchGroup> batch_group_;
  UpdateLog updates_;
  BufferSources buffer_sources_;
  Join* join_ = nullptr;
  int64_t serials_ = 0;
  int64_t local_steps_ = 0;
  std::atomic<bool> has_marked_region_ = false;
  bool in_micro_batch_ = false;
  std::vector<WeightedLoss>* closure_losses_ = nullptr;
  int no_sync_depth_ = 0;
  bool owes_reduction_ = false;
  bool awaits_update_ = false;
  bool any_rank_has_edits_ = false;
  int64_t noted_weights_ = 0;
  int64_t reductions_ = 0;
  int64_t closed_windows_ = 0;
  int64_t own_windows_ = 0;
  OneTimeWarning about_regions_;
};

}  // namespace accel::detail
