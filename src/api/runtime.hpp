#pragma once

#include <algorithm>
#include <memory>
#include <thread>
#include <vector>

#include "base/report.hpp"
#include "base/stop_signals.hpp"
#include "checkpoint/checkpointer.hpp"
#include "config/settings.hpp"
#include "data/active_passes.hpp"
#include "state/job.hpp"
#include "tracking/step_summary.hpp"
#include "tracking/trackers.hpp"
#include "training/forward_scope.hpp"
#include "training/managed_optimizer.hpp"
#include "training/managed_scheduler.hpp"
#include "training/pipeline_runner.hpp"
#include "training/training_step.hpp"
#include "weights/precision.hpp"

namespace accel::detail {

/// What was prepared, by the address of the user's object, for as long as a handle holds it.
/// Entries keep the order in which they came, which is the same on all ranks.
template <typename Entry>
class Registry {
 public:
  template <typename Make>
  std::shared_ptr<Entry> find_or(const void* object, Make make) {
    std::erase_if(entries_, [](const auto& entry) { return entry.second.expired(); });
    if (const auto found = std::ranges::find(entries_, object, &Known::first);
        found != entries_.end()) {
      return found->second.lock();
    }
    std::shared_ptr<Entry> entry = make();
    entries_.emplace_back(object, entry);
    return entry;
  }

  template <typename Function>
  void for_each(Function function) const {
    for (const auto& entry : all()) function(*entry);
  }

  [[nodiscard]] std::vector<std::shared_ptr<Entry>> all() const {
    std::vector<std::shared_ptr<Entry>> alive;
    for (const auto& [object, entry] : entries_) {
      if (auto locked = entry.lock()) alive.push_back(std::move(locked));
    }
    return alive;
  }

 private:
  using Known = std::pair<const void*, std::weak_ptr<Entry>>;
  std::vector<Known> entries_;
};

/// Everything that an `Accelerator` owns.
struct Runtime {
  /// First, so that it lasts while the others wait for a save or for the other ranks.
  std::optional<StopSignals> stop_signals;
  Settings settings;
  Job job;
  std::unique_ptr<Parallelism> parallel;
  std::shared_ptr<TrainingStep> step;
  /// For `require_mixed_precision`: the losses so far, and the autocast opt-outs before this run.
  uint64_t losses = 0;
  int64_t earlier_opt_outs = 0;
  std::shared_ptr<ActivePasses> passes = std::make_shared<ActivePasses>();
  Registry<ManagedOptimizer> optimizers;
  Registry<ManagedScheduler> schedulers;
  Registry<Loader> loaders;
  std::vector<Stateful> objects;
  std::unique_ptr<Checkpointer> checkpointer;
  std::unique_ptr<Trackers> trackers;
  StepClock step_clock;
  PipelineRunner pipeline;
  bool trigger = false;
  OneTimeWarning about_row_lengths;
  std::thread::id thread = std::this_thread::get_id();

  [[nodiscard]] TrainingState training_state() const;
  /// What is switched on while this model runs.
  [[nodiscard]] ForwardMode forward_mode(const ManagedModel& model) const {
    return {
        .device = job.state.device.type(),
        .autocast = settings.casts.needs_guard ? std::nullopt : dtype_of(job.state.mixed_precision),
        .rewrites = model.rewrites,
        .traced = model.traced};
  }

  /// Takes the models and optimizers as they now are. Collective if one has changed.
  void follow_changes(Arrival arrival) const {
    parallel->models.follow_changes(arrival);
    optimizers.for_each([&](auto& optimizer) { optimizer.register_weights(arrival); });
  }

  void skip_setup() { step_clock.skip_setup(step->own_windows()); }

  /// As `Registry::find_or`, and leaves the time that it takes out of the step summary.
  template <typename Entry, typename Make>
  std::shared_ptr<Entry> enrol(Registry<Entry>& registry, const void* object, Make make) {
    auto entry = registry.find_or(object, make);
    skip_setup();
    return entry;
  }

  template <typename Scheduler>
  std::shared_ptr<ManagedScheduler> manage_scheduler(Scheduler* scheduler) {
    return schedulers.find_or(scheduler,
                              [&] { return std::make_shared<ManagedScheduler>(scheduler, step); });
  }
};

/// The live `Accelerator`'s runtime, or null.
Runtime* live_runtime();

}  // namespace accel::detail
