#include "checkpoint/load_plan.hpp"

#include <fmt/ranges.h>

#include "base/text.hpp"
#include "checkpoint/state/optimizers.hpp"
#include "checkpoint/state/randomness.hpp"
#include "checkpoint/state/values.hpp"
#include "checkpoint/verdict.hpp"
#include "optim/optimizer_state.hpp"
#include "torch_internals/autocast.hpp"
#include "training/on_masters.hpp"

namespace accel::detail {
namespace {

size_t count_files(const StoredCheckpoint& checkpoint, std::string_view stem) {
  return checkpoint.count([&](size_t index) { return indexed_file(stem, index); });
}

}  // namespace

LoadPlan::LoadPlan(const TrainingState& state, const StoredCheckpoint& checkpoint)
    : state_(state), checkpoint_(checkpoint) {
  if (checkpoint.manifest()) read_extras();
  add_models();
  const size_t saved = checkpoint.optimizers();
  const size_t optimizers = require_saved("optimizer", saved, state.optimizers.size(),
                                          indexed_file(OPTIMIZER_NAME, saved));
  for (size_t index = 0; index < optimizers; ++index) add_optimizer(index);
  add_progress();
  add_objects();
}

std::string LoadPlan::subject(const std::string& file, std::string_view what) const {
  return fmt::format("{} does not match {}", shown(checkpoint_.folder().path() / file), what);
}

size_t LoadPlan::require_saved(std::string_view kind, size_t saved, size_t prepared,
                               const std::string& first_absent) {
  const Path& folder = checkpoint_.folder().path();
  const std::string counts =
      fmt::format("{} has {} {}(s), and the program {}", shown(folder), saved, kind, prepared);
  if (saved > prepared) warnings_.push_back(counts + ". The others are not loaded.");
  if (saved >= prepared) return prepared;
  // Accelerate writes its files in place, so it may have been stopped.
  if (!checkpoint_.manifest()) throw Damage(fmt::format("{}: {} is missing", counts, first_absent));
  fail("{}. Prepare and register the same objects as when it was saved.", counts);
}

void LoadPlan::read_extras() {
  const Communicator& ranks = *state_.job->world;
  const bool same_ranks = checkpoint_.ranks() == ranks.size();
  checkpoint_.read(state_file, [&](const Datum& saved) {
    windows_ = std::clamp<int64_t>(saved.at("windows").integer(), 0, int64_t{1} << 60);
    next_number_ = std::clamp<int64_t>(saved.at("next_number").integer(), 0, int64_t{1} << 60);
    for (const Datum& tensors : saved.at("loose_weights").items())
      loose_weights_.push_back(tensors_in(tensors));
    RunPosition run;
    if (const Datum* name = saved.find("run_name")) run.name = name->text();
    if (const Datum* step = saved.find("last_logged_step"))
      run.last_step = std::clamp<int64_t>(step->integer(), 0, int64_t{1} << 62);
    changes_.emplace_back([this, run] { state_.move_run(run); });
    std::vector<std::string> keys;
    for (const Datum& key : saved.at("differs_by_rank").items())
      keys.push_back(printable(key.text()));
    if (same_ranks || keys.empty()) return;
    warnings_.push_back(fmt::format(
        "{} was saved by {} ranks whose {} differed. Buffers and registered objects are now rank "
        "0's, "
        "and PowerSGD starts afresh.",
        shown(checkpoint_.folder().path()), checkpoint_.ranks(), fmt::join(keys, ", ")));
  });
  if (same_ranks && checkpoint_.lists(rank_file(ranks.rank()))) {
    checkpoint_.read(rank_file(ranks.rank()), [&](const Datum& saved) {
      static_cast<void>(saved.keys());
      own_ = saved;
    });
  }
}

void LoadPlan::add_weights(std::vector<LiveTensor> tensors, const StoredTensors& stored,
                           const std::string& mismatch) {
  Differences differences;
  const WeightLoad& load = weights_.emplace_back(std::move(tensors), stored, differences);
  differences.require_none(mismatch);
  load.require_present(checkpoint_);
}

void LoadPlan::add_models() {
  const size_t saved = checkpoint_.models();
  const Path& folder = checkpoint_.folder().path();
  if (saved > state_.models.size()) {
    fail("{} has {} model(s), but {} are prepared. Prepare them first, and keep their handles.",
         shown(folder), saved, state_.models.size());
  }
  require_saved("model", saved, state_.models.size(),
                model_file(saved, Serialization::Safetensors));
  for (size_t index = 0; index < saved; ++index) {
    StoredTensors stored = checkpoint_.model(index);
    if (const Datum* buffers = own_.find(buffers_key(index))) {
      for (const auto& [name, buffer] : reading(folder, [&] { return tensors_in(*buffers); }))
        stored[name] = buffer;
    }
    add_weights(live_tensors(state_.models[index], &state_.step->engine()), stored,
                fmt::format("{} does not match model #{}", shown(folder), index));
  }
}

void LoadPlan::add_optimizer(size_t index) {
  ManagedOptimizer& managed = *state_.optimizers[index];
  torch::optim::Optimizer& optimizer = managed.optimizer();
  DataParallel& engine = state_.step->engine();
  const OptimizerWeights weights(optimizer, state_.models, engine);
  const std::string file = indexed_file(OPTIMIZER_NAME, index);
  const std::string mismatch = subject(file, "the optimizer");
  if (index < loose_weights_.size()) add_weights(weights.loose, loose_weights_[index], mismatch);
  checkpoint_.read(file, [&](const Datum& saved) {
    if (!has_known_state(optimizer)) return add_other_optimizer(file, optimizer, saved);
    const bool has_parts = checkpoint_.lists(parts_file(OPTIMIZER_NAME, index, 0));
    const OptimizerLoad load(optimizer, weights, saved,
                             has_parts ? checkpoint_.parts(OPTIMIZER_NAME, index) : StoredTensors(),
                             mismatch);
    load.require_present(checkpoint_);
    changes_.emplace_back([load, &managed, &engine] {
      managed.optimizer().state().clear();
      managed.release();
      load.apply();
      const OnMasters marks_state_as_partial(managed.optimizer(), engine);
    });
  });
}

void LoadPlan::add_other_optimizer(const std::string& file, torch::optim::Optimizer& optimizer,
                                   const Datum& saved) {
  DataParallel& engine = state_.step->engine();
  const std::string mismatch = subject(file, "the optimizer");
  if (saved.find("rates") == nullptr ||
      saved.at("rates").items().size() != optimizer.param_groups().size()) {
    fail("{}: it is another kind of optimizer's, or has other parameter groups", mismatch);
  }
  const Datum* cut = saved.find("cut");
  const std::string then = cut != nullptr ? cut->text() : "whole";
  const bool has_shards = OnMasters(optimizer, engine).has_shards();
  const std::string now =
      OnMasters(optimizer, engine).is_partial() ? state_.shard_signature() : "whole";
  const bool has_state = cut != nullptr || !saved.at("archive").keys().empty();
  if (has_state && then != now) {
    fail(
        "{}: its state is {} there and {} here. Only that of SGD, Adam, AdamW, Adagrad and RMSprop "
        "can be resharded.",
        mismatch, printable(then), now);
  }
  std::vector<std::optional<double>> rates;
  for (const Datum& rate : saved.at("rates").items()) {
    rates.push_back(rate.is_none() ? std::nullopt : std::optional(rate.number()));
  }
  const auto archive = has_state
                           ? to_archive(cut != nullptr ? own_.at(file) : saved.at("archive"),
                                        has_shards ? state_.job->shard_device : engine.device())
                           : nullptr;
  early_changes_.emplace_back([&optimizer, &engine, archive, rates] {
    const OnMasters on_masters(optimizer, engine);
    if (archive) load_archive(optimizer, *archive);
    for (size_t group = 0; group < rates.size(); ++group) {
      if (const auto rate = rates[group]) optimizer.param_groups()[group].options().set_lr(*rate);
    }
  });
}

void LoadPlan::add_objects() {
  const size_t saved = checkpoint_.count(object_file);
  if (saved > state_.objects.size()) {
    fail(
        "{} has {} registered object(s), and the program {}. Call register_for_checkpointing() "
        "first.",
        shown(checkpoint_.folder().path()), saved, state_.objects.size());
  }
  require_saved("registered object", saved, state_.objects.size(), object_file(saved));
  for (size_t index = 0; index < saved; ++index) {
    const std::string file = object_file(index);
    early_changes_.push_back(checkpoint_.read(file, [&](const Datum& common) {
      const Datum* own = own_.find(file);
      return plan_object(state_.objects[index], own != nullptr ? *own : common,
                         subject(file, "the registered object"));
    }));
  }
}

void LoadPlan::add_progress() {
  TrainingStep& step = *state_.step;
  const Communicator& ranks = *state_.job->world;
  const Mesh& mesh = state_.job->state.mesh;
  const std::string folder = shown(checkpoint_.folder().path());
  const auto add = [&](const std::string& file, const auto& plan) {
    changes_.push_back(checkpoint_.read(file, plan));
  };

  const size_t saved = count_files(checkpoint_, SCHEDULER_NAME);
  const size_t schedulers = require_saved("scheduler", saved, state_.schedulers.size(),
                                          indexed_file(SCHEDULER_NAME, saved));
  for (size_t index = 0; index < schedulers; ++index) {
    const std::string file = indexed_file(SCHEDULER_NAME, index);
    add(file, [&](const Datum& state) {
      return plan_scheduler(*state_.schedulers[index], state, subject(file, "the scheduler"));
    });
  }

  const size_t loaders = checkpoint_.manifest() ? count_files(checkpoint_, SAMPLER_NAME) : 0;
  if (loaders != state_.loaders.size()) {
    warnings_.push_back(fmt::format("{} has the position of {} loader(s), and the program has {}",
                                    folder, loaders, state_.loaders.size()));
  }
  for (size_t index = 0; index < std::min(loaders, state_.loaders.size()); ++index) {
    const std::string file = indexed_file(SAMPLER_NAME, index);
    add(file, [&](const Datum& state) {
      return plan_loader(*state_.loaders[index], state, mesh.data_rank(), mesh.data_size(),
                         subject(file, "the loader"));
    });
  }

  if (step.settings().scaler.enabled && checkpoint_.lists(std::string(SCALER_NAME))) {
    add(std::string(SCALER_NAME), [&](const Datum& state) { return plan_scaler(step, state); });
  } else if (step.settings().scaler.enabled) {
    warnings_.push_back(
        fmt::format("{} has no {}, so the loss scale stays as it is", folder, SCALER_NAME));
  }
  // Ranks that divide a layer need one stream, whatever mesh has saved.
  changes_.push_back(plan_generators(checkpoint_, ranks.rank() - mesh.coordinate(Axis::Tensor),
                                     step.engine().device()));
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

void LoadPlan::apply(std::string_view call) const {
  TrainingStep& step = *state_.step;
  Communicator& ranks = *state_.job->world;
  on_all_ranks(ranks, call, [&] {
    for (const Change& change : early_changes_) change();
  });
  step.resume_after(windows_);
  on_all_ranks(ranks, call, [&] {
    for (const WeightLoad& load : weights_) load.apply();
  });
  for (const WeightLoad& load : weights_) load.publish(step.engine());
  forget_cast_weights();
  on_all_ranks(ranks, call, [&] {
    for (const Change& change : changes_) change();
  });
  for (const std::string& warning : warnings_) {
    if (ranks.rank() == 0) warn(warning);
  }
}

}  // namespace accel::detail
