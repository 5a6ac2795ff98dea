// A drawn program as a user of accel writes it: every micro-batch runs the same loop body.
#include <accel/testing.hpp>

#include <fmt/format.h>

#include <numeric>

#include "drawn/objects.hpp"
#include "drawn/runs.hpp"

namespace accel::tests::drawn {
namespace {

/// Where the program is. It alone outlives a restart.
struct Cursor {
  size_t micro_batch = 0;
  size_t action = 0;
  /// The last one, or null.
  const Action* restart = nullptr;
};

/// The program from its start, or from a restart, to the next restart or its end.
class AccelRun {
 public:
  AccelRun(const Program& program, const std::filesystem::path& folder, Cursor& cursor, Seen& seen)
      : program_(program),
        cursor_(cursor),
        seen_(seen),
        accelerator_(options_for(
            program, cursor.restart != nullptr ? cursor.restart->launch : program.launch,
            detail::launched_ranks(), folder)),
        rank_(accelerator_.process_index()),
        objects_(program, rank_ + (cursor.restart != nullptr ? 100 : 0)) {
    const Late late = cursor.restart != nullptr ? cursor.restart->late : Late::Nothing;
    if (late != Late::Groups) repeat_changes_of_structure();
    prepare_models();
    if (late != Late::Optimizers) prepare_optimizers();
    if (program.feed == Feed::Loader) {
      loader_ = accelerator_.prepare(
          DataLoader(at::arange(program.samples_per_epoch), {.batch_size = rows_per_rank}));
    }
    if (program.average == Average::Registered)
      accelerator_.register_for_checkpointing(*objects_.average);
    EXPECT_EQ(accelerator_.resume(), cursor.restart != nullptr);
    if (late == Late::Optimizers) prepare_optimizers();
    if (late == Late::Groups) repeat_changes_of_structure();
  }

  /// Returns false if the program is to be restarted.
  bool run() {
    if (cursor_.restart != nullptr && !act()) return false;
    while (!is_over()) {
      if (!loader_) {
        if (!loop_body(own_samples())) return false;
        continue;
      }
      for (const at::Tensor& samples : *loader_) {
        if (!loop_body(samples)) return false;
        if (is_over()) break;
      }
    }
    see_weights("at the end");
    return true;
  }

 private:
  using Model = PreparedModel<std::shared_ptr<Mlp>>;

  [[nodiscard]] bool is_over() const {
    return cursor_.micro_batch == program_.micro_batches.size();
  }
  [[nodiscard]] const MicroBatch& batch() const {
    return program_.micro_batches[cursor_.micro_batch];
  }

  [[nodiscard]] at::Tensor own_samples() const {
    const auto& rows = batch().rows;
    const int64_t first = std::reduce(rows.begin(), rows.begin() + rank_, batch().first_sample);
    return at::arange(first, first + rows[rank_]);
  }

  void repeat_changes_of_structure() {
    for (size_t index = 0; index <= cursor_.micro_batch; ++index) {
      const auto& actions = program_.micro_batches[index].then;
      const size_t done = index < cursor_.micro_batch ? actions.size() : cursor_.action;
      for (const Action& action : std::span(actions).first(done)) {
        if (action.kind < Action::Kind::ShrinkWeights) objects_.apply(action, rank_);
      }
    }
  }

  void prepare_models() {
    const auto prepare = [&](const std::shared_ptr<Mlp>& module, Forward& call) {
      const Model model = accelerator_.prepare(module);
      models_.insert_or_assign(module.get(), model);
      call = [model, calls_forward = program_.calls_forward](const at::Tensor& input) {
        return calls_forward ? model->forward(input).to(input.scalar_type()) : model(input);
      };
    };
    prepare(objects_.net, objects_.call_net);
    if (objects_.critic) prepare(objects_.critic, objects_.call_critic);
    if (program_.average >= Average::Prepared) {
      prepare(objects_.average, objects_.call_average);
    } else {
      objects_.call_average = [this](const at::Tensor& x) { return objects_.average->forward(x); };
    }
  }

  void prepare_optimizers() {
    for (const auto& optimizer : objects_.optimizers)
      optimizers_.push_back(accelerator_.prepare(*optimizer));
    if (objects_.scheduler) scheduler_ = accelerator_.prepare(*objects_.scheduler);
  }

  bool loop_body(const at::Tensor& samples) {
    if (!program_.calls_accumulate) return train(samples), act();
    const auto scope = accelerator_.accumulate();
    train(samples);
    return act();
  }

  void train(const at::Tensor& samples) {
    const Ending ending = batch().ending;
    const bool steps = ending == Ending::Step || ending == Ending::Overflow;
    const bool clears_last = !program_.clears_first && ending != Ending::SkipAndKeep;
    const Mlp& net = *objects_.net;
    const at::Tensor prediction = objects_.predict(samples);
    if (const auto& critic = objects_.critic) {
      if (program_.clears_first) clear(*critic);
      backward(objects_.critic_loss(prediction, samples), samples);
      if (steps) step(*critic, "critic");
      if (clears_last) clear(*critic);
    }

    const bool freezes_critic = program_.optimizers == Optimizers::GanFreezingTheCritic;
    if (program_.clears_first) clear(net);
    if (freezes_critic) set_trainable(*objects_.critic, false);
    const Terms terms = objects_.loss(prediction, samples);
    if (ending == Ending::Overflow && rank_ == 0)
      terms.back().register_hook([](const at::Tensor& gradient) { return gradient * INFINITY; });
    backward(terms, samples);
    if (freezes_critic) set_trainable(*objects_.critic, true);
    see("the type of the activations", at::tensor(static_cast<int>(net.computed_in)));
    if (steps) step(net, "model");
    if (steps && scheduler_) scheduler_->step();
    if (clears_last) clear(net);
    if (clears_last && program_.optimizers == Optimizers::Gan) clear(*objects_.critic);
    if (objects_.average && accelerator_.sync_gradients()) objects_.update_average();
  }

  void backward(const Terms& terms, const at::Tensor& samples) {
    for (const at::Tensor& term : terms) {
      BackwardOptions options{.retain_graph = &term != &terms.back()};
      if (program_.feed == Feed::Weighted) options.weight = static_cast<double>(samples.size(0));
      accelerator_.backward(term, options);
    }
  }

  [[nodiscard]] std::span<const PreparedOptimizer> optimizers_of(const Mlp& model) const {
    if (!objects_.critic) return optimizers_;
    return std::span(optimizers_).subspan(&model == objects_.net.get() ? 0 : 1, 1);
  }

  void step(const Mlp& model, const char* name) {
    if (program_.guarded != Guarded::Nothing && !accelerator_.sync_gradients()) return;
    const auto weights = objects_.weights_of(model);
    if (program_.clipping == Clipping::Value) accelerator_.clip_grad_value_(weights, value_limit);
    if (program_.clipping == Clipping::Norm || program_.clipping == Clipping::MaxNorm) {
      const double order = program_.clipping == Clipping::Norm ? 2 : INFINITY;
      const at::Tensor norm = accelerator_.clip_grad_norm_(weights, max_norm, order);
      const bool overflows = batch().ending == Ending::Overflow && &model == objects_.net.get();
      if (batch().closes && !overflows) see(fmt::format("the {}'s gradient norm", name), norm);
    }
    for (const PreparedOptimizer& optimizer : optimizers_of(model)) optimizer.step();
  }

  void clear(const Mlp& model) const {
    if (program_.guarded == Guarded::StepAndClearing && !accelerator_.sync_gradients()) return;
    if (program_.clearing == Clearing::Module) return models_.at(&model)->zero_grad();
    for (const PreparedOptimizer& optimizer : optimizers_of(model))
      optimizer.zero_grad(program_.clearing == Clearing::Optimizer);
  }

  // Does what is left of the micro-batch's actions. Returns false at a restart.
  bool act() {
    using enum Action::Kind;
    while (cursor_.action < batch().then.size()) {
      const size_t index = cursor_.action++;
      const Action& action = batch().then[index];
      if (action.kind == Restart) {
        accelerator_.save_state();
        accelerator_.wait_for_save();
        cursor_.restart = &action;
        return false;
      }
      if (action.kind == Evaluate || action.kind == EvaluateOnOneRank) {
        const at::Tensor output =
            action.kind == Evaluate || rank_ == 0 ? objects_.evaluate() : at::Tensor();
        see(fmt::format("the output in action {}", index),
            action.kind == Evaluate ? output : from_first_rank(output));
      } else if (action.kind == ReadWeights) {
        see_weights(fmt::format("in micro-batch {:2}, action {}", cursor_.micro_batch, index));
      } else {
        change(action);
      }
    }
    cursor_.action = 0;
    ++cursor_.micro_batch;
    return true;
  }

  [[nodiscard]] at::Tensor from_first_rank(const at::Tensor& output) const {
    std::vector<double> values;
    if (output.defined()) {
      const at::Tensor flat = output.to(at::kDouble).flatten();
      values.assign(flat.data_ptr<double>(), flat.data_ptr<double>() + flat.numel());
    }
    return at::tensor(accelerator_.broadcast_object(values));
  }

  void change(const Action& action) {
    if (action.kind == Action::Kind::ReplaceHeadWithNewOptimizers) {
      scheduler_.reset();
      optimizers_.clear();
    }
    objects_.apply(action, rank_);
    if (action.prepares_again) prepare_models();
    if (optimizers_.empty()) prepare_optimizers();
  }

  void see_weights(const std::string& when) {
    std::vector<at::Tensor> all;
    const auto note = [&](const std::string& name, const at::Tensor& tensor) {
      all.push_back(tensor.detach().to(at::kDouble, false, /*copy=*/true).flatten());
      seen_[fmt::format("{}: {}", when, name)] = all.back();
    };
    for (const auto& [prefix, module] : {std::pair("model.", objects_.net),
                                         {"critic.", objects_.critic},
                                         {"average.", objects_.average}}) {
      if (!module) continue;
      auto state = module->named_parameters();
      state.update(module->named_buffers());
      if (const auto model = models_.find(module.get()); model != models_.end())
        state = accelerator_.get_state_dict(model->second);
      for (const auto& item : state) note(prefix + item.key(), item.value());
    }
    if (objects_.gain.defined()) note("model.gain", objects_.gain);
    EXPECT_TRUE(testing::same_on_all_ranks(at::cat(all))) << when;
  }

  void see(std::string_view what, const at::Tensor& value) {
    seen_[fmt::format("in micro-batch {:2}: {}", cursor_.micro_batch, what)] = value;
  }

  const Program& program_;
  Cursor& cursor_;
  Seen& seen_;
  Accelerator accelerator_;
  int rank_;
  Objects objects_;
  std::map<const Mlp*, Model> models_;
  std::vector<PreparedOptimizer> optimizers_;
  std::optional<PreparedScheduler> scheduler_;
  std::optional<DataLoader<at::Tensor>> loader_;
};

}  // namespace

Options options_for(const Program& program, const Launch& launch, int ranks,
                    const std::filesystem::path& folder) {
  Options options{.gradient_accumulation_steps = program.accumulation_steps,
                  .timeout = std::chrono::minutes(1),
                  .mixed_precision = program.mixed_precision(),
                  .sharding_strategy = launch.strategy,
                  .project_dir = folder,
                  .async_save = launch.saves_asynchronously};
  if (program.clipping == Clipping::ByOption) options.gradient_clipping = max_norm;
  if (program.precision == Precision::Bf16O2 || program.precision == Precision::Fp16O2)
    options.amp_level = AmpLevel::O2;
  // The scale changes often, and stays too small to overflow by itself.
  if (program.mixed_precision() == PrecisionType::FP16)
    options.scaler = {.init_scale = 4, .growth_interval = 2};
  if (launch.strategy >= ShardingStrategy::HYBRID_SHARD && ranks % 2 == 0)
    options.dp_shard_size = 2;
  if (launch.has_small_units) options.bucket_cap_mb = 1e-4;
  if (launch.has_small_units && launch.strategy != ShardingStrategy::NO_SHARD)
    options.min_num_params = 1;
  if (launch.overlaps) options.overlap_communication = true;
  if (launch.shards_checkpoints) options.state_dict_type = StateDictType::SHARDED_STATE_DICT;
  return options;
}

Seen run_with_accel(const Program& program, const std::filesystem::path& folder) {
  Seen seen;
  Cursor cursor;
  while (!AccelRun(program, folder, cursor, seen).run()) {
  }
  return seen;
}

}  // namespace accel::tests::drawn
