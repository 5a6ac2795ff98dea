// The part of `LoadPlan` that deals with optimizers.
#include "base/text.hpp"
#include "checkpoint/load_plan.hpp"
#include "checkpoint/state/optimizers.hpp"
#include "checkpoint/state/values.hpp"
#include "optim/optimizer_state.hpp"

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
    add_weights(OptimizerWeights(optimizer, state_->models, state_->parallel->weights).loose,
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
  const std::string file = indexed_file(OPTIMIZER_NAME, index);
  if (!has_known_state(optimizer)) return add_other_optimizer(file, managed, saved);
  const bool has_parts = checkpoint_.lists(parts_file(OPTIMIZER_NAME, index, 0));
  OptimizerWeights weights(optimizer, state_->models, state_->parallel->weights);
  // Groups beyond the saved ones that came after the load are new in this run.
  if (is_applied_) weights.groups.resize(saved.at("param_groups").items().size());
  const OptimizerLoad load(optimizer, weights, saved,
                           has_parts ? checkpoint_.parts(OPTIMIZER_NAME, index) : StoredTensors(),
                           subject(file, "the optimizer"));
  load.require_present(checkpoint_);
  changes_.emplace_back([load, &managed] {
    managed.optimizer().state().clear();
    managed.release();
    load.apply();
    const OnShards marks_state_as_partial = managed.on_shards();
  });
}

void LoadPlan::add_other_optimizer(const std::string& file, ManagedOptimizer& managed,
                                   const Datum& saved) {
  torch::optim::Optimizer& optimizer = managed.optimizer();
  const std::string mismatch = subject(file, "the optimizer");
  if (const size_t groups = saved.at("rates").items().size();
      groups != optimizer.param_groups().size()) {
    fail("{}: it has {} parameter group(s), and the optimizer {}", mismatch, groups,
         optimizer.param_groups().size());
  }
  const Datum* cut = saved.find("cut");
  if (cut == nullptr && saved.at("archive").keys().empty()) return;
  const WeightStore& store = state_->parallel->weights;
  const bool has_shards =
      cut != nullptr && std::ranges::any_of(optimizer.param_groups(), [&](const auto& group) {
        return std::ranges::any_of(
            group.params(), [&](const auto& one) { return store.layout_of(one).is_sharded; });
      });
  const bool may_be_partial = has_shards || state_->job->groups.model->size() > 1;
  if (const std::string now = may_be_partial ? state_->shard_signature() : "whole";
      cut != nullptr && cut->text() != now) {
    fail(
        "{}: its state is {} there and {} here. Only that of SGD, Adam, AdamW, SparseAdam, Adagrad "
        "and RMSprop can be resharded.",
        mismatch, printable(cut->text()), now);
  }
  const auto archive =
      to_archive(cut != nullptr ? own_.at(file) : saved.at("archive"),
                 has_shards ? state_->job->shard_device : state_->job->state.device);
  early_changes_.emplace_back([&managed, &store, archive, is_partial = cut != nullptr] {
    {
      const OnShards scope(managed.optimizer(), store, is_partial);
      load_archive(managed.optimizer(), *archive);
    }
    managed.adopt_state(is_partial);
  });
}

}  // namespace accel::detail
