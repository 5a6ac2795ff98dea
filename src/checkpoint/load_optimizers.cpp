// The part of `LoadPlan` that deals with optimizers.
#include "base/text.hpp"
#include "checkpoint/load_plan.hpp"
#include "checkpoint/state/optimizers.hpp"
#include "checkpoint/state/values.hpp"
#include "optim/optimizer_state.hpp"
#include "training/on_masters.hpp"

namespace accel::detail {
namespace {

using GroupRates = std::vector<std::optional<double>>;

GroupRates present_rates(const torch::optim::Optimizer& optimizer) {
  GroupRates rates;
  for (const auto& group : optimizer.param_groups()) rates.push_back(rate_of(group.options()));
  return rates;
}

GroupRates saved_rates(const torch::optim::Optimizer& optimizer, const Datum& saved,
                       std::string_view subject) {
  const bool is_known = has_known_state(optimizer);
  const Datum* groups = saved.find(is_known ? "param_groups" : "rates");
  if (groups == nullptr) fail("{}: it is another kind of optimizer's", subject);
  GroupRates rates;
  for (const Datum& group : groups->items()) {
    const Datum& rate = is_known ? group.at("lr") : group;
    rates.push_back(rate.is_none() ? std::nullopt : std::optional(rate.number()));
  }
  return rates;
}

Change plan_rates(torch::optim::Optimizer& optimizer, GroupRates rates) {
  rates.resize(optimizer.param_groups().size());
  return [&optimizer, rates = std::move(rates)] {
    for (size_t group = 0; group < rates.size(); ++group) {
      if (const auto rate = rates[group]) optimizer.param_groups()[group].options().set_lr(*rate);
    }
  };
}

}  // namespace

void LoadPlan::add_optimizers() {
  for (const ShortOptimizer& waiting : std::exchange(left_.short_optimizers, {})) {
    const auto managed = waiting.optimizer.lock();
    if (!managed) {  // The program has made another in its place.
      left_.optimizers.insert(std::ranges::lower_bound(left_.optimizers, waiting.index),
                              waiting.index);
    } else if (managed->optimizer().param_groups().size() < waiting.saved_groups) {
      left_.short_optimizers.push_back(waiting);
    } else {
      add_late_groups(waiting, *managed);
    }
  }
  serve(state_->optimizers, left_.optimizers,
        [&](const auto& managed, size_t index) { add_optimizer(managed, index); });
}

void LoadPlan::add_optimizer(const std::shared_ptr<ManagedOptimizer>& managed, size_t index) {
  torch::optim::Optimizer& optimizer = managed->optimizer();
  const std::string file = indexed_file(OPTIMIZER_NAME, index);
  const std::string mismatch = subject(file, "the optimizer");
  if (index < loose_weights_.size()) {
    add_weights(OptimizerWeights(optimizer, state_->models, state_->step->engine()).loose,
                loose_weights_[index], mismatch);
  }
  checkpoint_.read(file, [&](const Datum& saved) {
    GroupRates rates = saved_rates(optimizer, saved, mismatch);
    const size_t groups = optimizer.param_groups().size();
    changes_.push_back(has_known_state(optimizer) ? plan_options(optimizer, saved, 0, mismatch)
                                                  : plan_rates(optimizer, rates));
    if (groups >= rates.size()) return add_optimizer_state(*managed, index, saved);
    const size_t saved_groups = rates.size();
    rates.resize(groups);
    left_.short_optimizers.push_back({managed, index, saved_groups, std::move(rates)});
  });
}

void LoadPlan::add_late_groups(const ShortOptimizer& waiting, ManagedOptimizer& managed) {
  torch::optim::Optimizer& optimizer = managed.optimizer();
  const std::string file = indexed_file(OPTIMIZER_NAME, waiting.index);
  const std::string mismatch = subject(file, "the optimizer");
  checkpoint_.read(file, [&](const Datum& saved) {
    add_optimizer_state(managed, waiting.index, saved);
    if (has_known_state(optimizer))
      changes_.push_back(plan_options(optimizer, saved, waiting.rates.size(), mismatch));
    // A program that has changed the first groups' rates since the load sets all rates itself.
    const GroupRates present = present_rates(optimizer);
    const bool sets_rates =
        !std::equal(waiting.rates.begin(), waiting.rates.end(), present.begin());
    changes_.push_back(
        plan_rates(optimizer, sets_rates ? present : saved_rates(optimizer, saved, mismatch)));
  });
}

void LoadPlan::add_optimizer_state(ManagedOptimizer& managed, size_t index, const Datum& saved) {
  torch::optim::Optimizer& optimizer = managed.optimizer();
  DataParallel& engine = state_->step->engine();
  const std::string file = indexed_file(OPTIMIZER_NAME, index);
  if (!has_known_state(optimizer)) return add_other_optimizer(file, optimizer, saved);
  const bool has_parts = checkpoint_.lists(parts_file(OPTIMIZER_NAME, index, 0));
  OptimizerWeights weights(optimizer, state_->models, engine);
  // Groups beyond the saved ones that came after the load are new in this run.
  if (is_applied_) weights.groups.resize(saved.at("param_groups").items().size());
  const OptimizerLoad load(optimizer, weights, saved,
                           has_parts ? checkpoint_.parts(OPTIMIZER_NAME, index) : StoredTensors(),
                           subject(file, "the optimizer"));
  load.require_present(checkpoint_);
  changes_.emplace_back([load, &managed, &engine] {
    managed.optimizer().state().clear();
    managed.release();
    load.apply();
    const OnMasters marks_state_as_partial(managed.optimizer(), engine);
  });
}

void LoadPlan::add_other_optimizer(const std::string& file, torch::optim::Optimizer& optimizer,
                                   const Datum& saved) {
  DataParallel& engine = state_->step->engine();
  const std::string mismatch = subject(file, "the optimizer");
  if (const size_t groups = saved.at("rates").items().size();
      groups != optimizer.param_groups().size()) {
    fail("{}: it has {} parameter group(s), and the optimizer {}", mismatch, groups,
         optimizer.param_groups().size());
  }
  const Datum* cut = saved.find("cut");
  const std::string then = cut != nullptr ? cut->text() : "whole";
  const bool has_shards = OnMasters(optimizer, engine).has_shards();
  const std::string now =
      OnMasters(optimizer, engine).is_partial() ? state_->shard_signature() : "whole";
  const bool has_state = cut != nullptr || !saved.at("archive").keys().empty();
  if (has_state && then != now) {
    fail(
        "{}: its state is {} there and {} here. Only that of SGD, Adam, AdamW, SparseAdam, Adagrad "
        "and RMSprop "
        "can be resharded.",
        mismatch, printable(then), now);
  }
  if (!has_state) return;
  const auto archive = to_archive(cut != nullptr ? own_.at(file) : saved.at("archive"),
                                  has_shards ? state_->job->shard_device : engine.device());
  early_changes_.emplace_back([&optimizer, &engine, archive] {
    const OnMasters on_masters(optimizer, engine);
    load_archive(optimizer, *archive);
  });
}

}  // namespace accel::detail
