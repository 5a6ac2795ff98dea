#include "checkpoint/load_plan.hpp"

#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include <numeric>

#include "checkpoint/state/generators.hpp"
#include "checkpoint/state/loaders.hpp"
#include "checkpoint/state/values.hpp"
#include "checkpoint/verdict.hpp"
#include "checkpoint/verification.hpp"
#include "torch_internals/autocast.hpp"

namespace accel::detail {
namespace {

size_t count_files(const StoredCheckpoint& checkpoint, std::string_view stem) {
  return checkpoint.count([&](size_t index) { return indexed_file(stem, index); });
}

std::deque<size_t> indices_below(size_t count) {
  std::deque<size_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

}  // namespace

LoadPlan::LoadPlan(const TrainingState& state, StoredCheckpoint checkpoint)
    : state_(&state), checkpoint_(std::move(checkpoint)) {
  if (checkpoint_.manifest()) read_extras();
  add_models();
  const size_t optimizers = checkpoint_.optimizers();
  left_.optimizers = require_saved("optimizer", optimizers, state.optimizers.size(),
                                   indexed_file(OPTIMIZER_NAME, optimizers));
  add_optimizers();
  const size_t schedulers = count_files(checkpoint_, SCHEDULER_NAME);
  left_.schedulers = require_saved("scheduler", schedulers, state.schedulers.size(),
                                   indexed_file(SCHEDULER_NAME, schedulers));
  add_schedulers();
  const size_t loaders = checkpoint_.manifest() ? count_files(checkpoint_, SAMPLER_NAME) : 0;
  if (loaders < state.loaders.size()) {
    warnings_.push_back(fmt::format("{} has the position of {} loader(s), and the program has {}",
                                    shown(folder()), loaders, state.loaders.size()));
  }
  left_.loaders = indices_below(loaders);
  serve(state.loaders, left_.loaders,
        [&](const auto& loader, size_t index) { add_loader(*loader, index); });
  add_progress();
  const size_t objects = checkpoint_.count(object_file);
  left_.objects =
      require_saved("registered object", objects, state.objects.size(), object_file(objects));
  add_objects();
}

std::string LoadPlan::subject(const std::string& file, std::string_view what) const {
  return fmt::format("{} does not match {}", shown(checkpoint_.folder().path() / file), what);
}

std::deque<size_t> LoadPlan::require_saved(std::string_view kind, size_t saved, size_t prepared,
                                           const std::string& first_absent) const {
  if (saved >= prepared) return indices_below(saved);
  const std::string counts =
      fmt::format("{} has {} {}(s), and the program {}", shown(folder()), saved, kind, prepared);
  // Accelerate writes its files in place, so it may have been stopped.
  if (!checkpoint_.manifest()) throw Damage(fmt::format("{}: {} is missing", counts, first_absent));
  fail("{}. Prepare and register the same objects as when it was saved.", counts);
}

void LoadPlan::read_extras() {
  const Communicator& ranks = *state_->job->world;
  const bool same_ranks = checkpoint_.ranks() == ranks.size();
  checkpoint_.read(state_file, [&](const Datum& saved) {
    windows_ = std::clamp<int64_t>(saved.at("windows").integer(), 0, int64_t{1} << 60);
    next_number_ = std::clamp<int64_t>(saved.at("next_number").integer(), 0, int64_t{1} << 60);
    for (const Datum& tensors : saved.at("loose_weights").items())
      loose_weights_.push_back(tensors_in(tensors));
    if (const Datum* by_model = saved.find("frozen_weights")) {
      for (const Datum& checksums : by_model->items()) {
        FrozenChecksums& weights = left_out_.emplace_back();
        for (const Datum& name : checksums.keys())
          weights[name.text()] = checksums.at(name.text()).integer();
      }
    }
    RunPosition run;
    if (const Datum* name = saved.find("run_name")) run.name = name->text();
    if (const Datum* step = saved.find("last_logged_step"))
      run.last_step = std::clamp<int64_t>(step->integer(), 0, int64_t{1} << 62);
    changes_.emplace_back([this, run] { state_->move_run(run); });
    for (const Datum& key : saved.at("differs_by_rank").items()) differing_.insert(key.text());
  });
  if (needs_dividing(compression_key)) {
    warnings_.push_back(fmt::format("{} was saved by {} ranks, so PowerSGD starts afresh",
                                    shown(folder()), checkpoint_.ranks()));
  }
  if (same_ranks && checkpoint_.lists(rank_file(ranks.rank()))) {
    checkpoint_.read(rank_file(ranks.rank()), [&](const Datum& saved) {
      static_cast<void>(saved.keys());
      own_ = saved;
    });
  }
}

bool LoadPlan::needs_dividing(const std::string& key) const {
  return differing_.contains(key) && checkpoint_.ranks() != state_->job->world->size();
}

void LoadPlan::read_own(int64_t rank, const std::string& key,
                        const std::function<void(const Datum*)>& use) const {
  const std::string file = rank_file(rank);
  if (!checkpoint_.lists(file)) return use(nullptr);
  if (!checkpoint_.folder().has(file)) {
    fail("{} lacks {}, which is on another host's disk. Copy it there, or load on {} ranks.",
         shown(folder()), file, checkpoint_.ranks());
  }
  checkpoint_.read(file, [&](const Datum& saved) { use(saved.find(key)); });
}

void LoadPlan::add_weights(std::vector<StateTensor> tensors, const StoredTensors& stored,
                           const std::string& mismatch) {
  Differences differences;
  const WeightLoad& load = weights_.emplace_back(std::move(tensors), stored, differences);
  differences.require_none(mismatch);
  load.require_present(checkpoint_);
}

void LoadPlan::add_models() {
  const size_t saved = checkpoint_.models();
  const Path& folder = checkpoint_.folder().path();
  if (saved > state_->models.size()) {
    fail("{} has {} model(s), but {} are prepared. Prepare them first, and keep their handles.",
         shown(folder), saved, state_->models.size());
  }
  left_out_.resize(saved);
  for (const size_t index : require_saved("model", saved, state_->models.size(),
                                          model_file(saved, Serialization::Safetensors))) {
    StoredTensors stored = checkpoint_.model(index);
    if (const Datum* buffers = own_.find(buffers_key(index))) {
      for (const auto& [name, buffer] : reading(folder, [&] { return tensors_in(*buffers); }))
        stored[name] = buffer;
    }
    add_weights(
        without(state_tensors(state_->models[index], &state_->parallel->weights), left_out_[index]),
        stored, fmt::format("{} does not match model #{}", shown(folder), index));
    if (needs_dividing(buffers_key(index))) add_mean_buffers(index, stored);
  }
}

void LoadPlan::add_mean_buffers(size_t index, const StoredTensors& common) {
  std::map<std::string, at::Tensor> sums;
  const NamedTensors buffers = state_->models[index].buffers();
  for (int64_t rank = 0; rank < checkpoint_.ranks(); ++rank) {
    read_own(rank, buffers_key(index), [&](const Datum* own) {
      const StoredTensors saved = own != nullptr ? tensors_in(*own) : common;
      for (const auto& [name, buffer] : buffers) {
        if (!buffer.is_floating_point() || !saved.contains(name)) continue;
        const at::Tensor values = read_tensor(*saved.at(name)).to(at::kDouble);
        sums[name] = sums.contains(name) ? sums[name] + values : values;
      }
    });
  }
  changes_.emplace_back([buffers, sums, ranks = checkpoint_.ranks()] {
    for (const auto& [name, buffer] : buffers) {
      if (sums.contains(name)) buffer.detach().copy_(sums.at(name) / ranks);
    }
  });
}

void LoadPlan::add_objects() {
  for (auto& left = left_.objects; !left.empty() && left.front() < state_->objects.size();
       left.pop_front()) {
    const Stateful& object = state_->objects[left.front()];
    const std::string file = object_file(left.front());
    const std::string mismatch = subject(file, "the registered object");
    if (!needs_dividing(file)) {
      early_changes_.push_back(checkpoint_.read(file, [&](const Datum& common) {
        const Datum* own = own_.find(file);
        return plan_object(object, own != nullptr ? *own : common, mismatch);
      }));
      continue;
    }
    if (!object.divide) {
      fail(
          "{} has a registered object, #{}, whose value differed between the {} ranks that saved "
          "it, and this job has {}. Load it on as many ranks, or say how to divide it with "
          "register_per_rank_state().",
          shown(folder()), left.front(), checkpoint_.ranks(), state_->job->world->size());
    }
    early_changes_.emplace_back([this, &object, file, mismatch] {
      object.divide(checkpoint_.ranks(), [&](int64_t rank, const Stateful& copy) {
        const auto load = [&](const Datum& saved) { plan_object(copy, saved, mismatch)(); };
        read_own(rank, file, [&](const Datum* own) {
          own != nullptr ? load(*own) : checkpoint_.read(file, load);
        });
      });
    });
  }
}

void LoadPlan::add_schedulers() {
  const SchedulerContext context{
      .python_ranks = checkpoint_.manifest() ? std::nullopt : std::optional(checkpoint_.ranks()),
      .optimizers = state_->optimizers,
      .sets_rates = is_applied_};
  serve(state_->schedulers, left_.schedulers, [&](const auto& scheduler, size_t index) {
    const std::string file = indexed_file(SCHEDULER_NAME, index);
    changes_.push_back(checkpoint_.read(file, [&](const Datum& saved) {
      return plan_scheduler(*scheduler, saved, context, subject(file, "the scheduler"));
    }));
  });
}

void LoadPlan::add_loader(Loader& loader, size_t index) {
  const std::string file = indexed_file(SAMPLER_NAME, index);
  changes_.push_back(checkpoint_.read(file, [&](const Datum& saved) {
    return plan_loader(loader, saved, subject(file, "the loader"));
  }));
}

// A loader over other data than any that was saved is a new one, and starts from its beginning.
void LoadPlan::add_late_loader(Loader& loader) {
  const auto holds_everywhere = [&](bool holds) {
    return state_->job->world->all_reduce_number(holds ? 1 : 0, ReduceOp::Min) > 0;
  };
  const auto found = std::ranges::find_if(left_.loaders, [&](size_t index) {
    return holds_everywhere(
        checkpoint_.read(indexed_file(SAMPLER_NAME, index),
                         [&](const Datum& saved) { return is_of_same_data(loader, saved); }));
  });
  if (found == left_.loaders.end()) return;
  if (!holds_everywhere(!loader.position().has_begun())) {
    fail(
        "a loader is in use, so it cannot take its position from {}. Prepare the optimizer before "
        "the loop.",
        shown(folder()));
  }
  add_loader(loader, *found);
  left_.loaders.erase(found);
}

void LoadPlan::add_progress() {
  TrainingStep& step = *state_->step;
  const Communicator& ranks = *state_->job->world;
  const std::string folder = shown(checkpoint_.folder().path());
  const auto add = [&](const std::string& file, const auto& plan) {
    changes_.push_back(checkpoint_.read(file, plan));
  };
  if (step.settings().scaler.enabled && checkpoint_.lists(std::string(SCALER_NAME))) {
    add(std::string(SCALER_NAME), [&](const Datum& state) { return plan_scaler(step, state); });
  } else if (step.settings().scaler.enabled) {
    warnings_.push_back(
        fmt::format("{} has no {}, so the loss scale stays as it is", folder, SCALER_NAME));
  }
  // Ranks that divide a model need one stream, whatever mesh has saved.
  const Communicator& alike = *state_->job->groups.model;
  const int first_alike = alike.size() == 1 ? ranks.rank() : alike.membership().job_ranks[0];
  changes_.push_back(plan_generators(checkpoint_, first_alike, state_->job->state.device));
  checkpoint_.read(generator_file(0), [&](const Datum& state) {
    const Datum* count = state.find("step");
    if (count == nullptr || count->integer() % step.settings().gradient_accumulation_steps == 0)
      return;
    warnings_.push_back(folder +
                        " was saved inside an accumulation window, whose gradients it lacks");
  });
  const bool compresses = step.settings().comm_hook == DDPCommunicationHookType::POWER_SGD;
  changes_.push_back(reading(checkpoint_.folder().path() / rank_file(ranks.rank()), [&] {
    return plan_compression(step, compresses ? own_.find(compression_key) : nullptr);
  }));
}

void LoadPlan::apply(std::string_view call) {
  TrainingStep& step = *state_->step;
  Communicator& ranks = *state_->job->world;
  for (size_t index = 0; index < left_out_.size(); ++index)
    require_same_base(state_->models[index], state_->parallel->weights, left_out_[index], folder());
  on_all_ranks(ranks, call, [&] {
    for (const Change& change : early_changes_) change();
  });
  step.resume_after(windows_);
  on_all_ranks(ranks, call, [&] {
    for (const WeightLoad& load : weights_) load.apply();
  });
  for (const WeightLoad& load : weights_) load.publish(state_->parallel->weights);
  forget_cast_weights();
  on_all_ranks(ranks, call, [&] {
    for (const Change& change : changes_) change();
  });
  is_applied_ = true;
  give_warnings();
  forget_changes();
}

void LoadPlan::give_warnings() const {
  for (const std::string& warning : warnings_) {
    if (state_->job->world->rank() == 0) warn(warning);
  }
}

void LoadPlan::forget_changes() {
  early_changes_.clear();
  weights_.clear();
  changes_.clear();
  warnings_.clear();
}

bool LoadPlan::has_leftovers() const {
  return !left_.optimizers.empty() || !left_.short_optimizers.empty() ||
         !left_.schedulers.empty() || !left_.loaders.empty() || !left_.objects.empty();
}

void LoadPlan::load_newcomers(const TrainingState& state) {
  state_ = &state;
  const auto forget = c10::make_scope_exit([&] { forget_changes(); });
  auto undo = c10::make_scope_exit([&, before = left_] { left_ = before; });
  add_optimizers();
  add_schedulers();
  // A program that only evaluates the model must read its data from the start.
  for (const auto& loader : state.loaders) {
    if (left_.optimizers.empty() && left_.served.insert(loader).second) add_late_loader(*loader);
  }
  add_objects();
  if (!early_changes_.empty() || !changes_.empty()) require_unchanged(checkpoint_);
  for (const Change& change : early_changes_) change();
  for (const WeightLoad& load : weights_) load.apply();
  for (const Change& change : changes_) change();
  undo.release();
  give_warnings();
}

void LoadPlan::require_nothing_left(std::string_view action) const {
  std::vector<std::string> lacking;
  const auto add = [&](size_t count, std::string_view what) {
    if (count > 0) lacking.push_back(fmt::format("{} {}", count, what));
  };
  add(left_.optimizers.size(), "optimizer(s) that the program has not prepared");
  for (const ShortOptimizer& waiting : left_.short_optimizers) {
    const auto managed = waiting.optimizer.lock();
    add(waiting.saved_groups - (managed ? managed->optimizer().param_groups().size() : 0),
        "parameter group(s) that add_param_group() has not added again");
  }
  add(left_.schedulers.size(), "scheduler(s) that the program has not prepared");
  add(left_.objects.size(), "registered object(s) that register_for_checkpointing() was not given");
  if (lacking.empty()) return;
  fail(
      "{} would lose state that was loaded from {}: that of {}. Add what is missing first, or load "
      "only the weights, with load_checkpoint_in_model().",
      action, shown(folder()), fmt::join(lacking, ", and of "));
}

}  // namespace accel::detail
