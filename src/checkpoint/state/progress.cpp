#include "checkpoint/state/progress.hpp"

#include <ATen/ops/tensor.h>

#include "checkpoint/state/values.hpp"
#include "checkpoint/state/weights.hpp"
#include "optim/initial_rates.hpp"
#include "torch_internals/private_members.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using torch::optim::LRScheduler;
using Plateau = torch::optim::ReduceLROnPlateauScheduler;

template <typename Integer>
Integer read_count(const Datum& saved, std::string_view key) {
  const int64_t count = saved.at(key).integer();
  if (count < 0 || !std::in_range<Integer>(count)) throw Malformed("its {} is {}", key, count);
  return static_cast<Integer>(count);
}

Datum list_of(const std::vector<double>& numbers) {
  return Datum::list({numbers.begin(), numbers.end()});
}

std::vector<at::Tensor> read_tensors(const Datum& list) {
  std::vector<at::Tensor> tensors;
  for (const Datum& item : list.items()) tensors.push_back(read_tensor(*item.stored()));
  return tensors;
}

Change plan_plateau(Plateau& scheduler, const Datum& saved) {
  return [state = state_of(scheduler), best = static_cast<float>(saved.at("best").number()),
          bad = read_count<int>(saved, "num_bad_epochs"),
          cooldown = read_count<int>(saved, "cooldown_counter"),
          epoch = read_count<int>(saved, "last_epoch")] {
    *state.best = best;
    *state.num_bad_epochs = bad;
    *state.cooldown_counter = cooldown;
    *state.last_epoch = epoch;
  };
}

std::vector<double> numbers_under(const Datum& saved, std::string_view key) {
  std::vector<double> numbers;
  if (const Datum* list = saved.find(key)) {
    for (const Datum& number : list->items()) numbers.push_back(number.number());
  }
  return numbers;
}

// Accelerate counts ranks times updates, except under split_batches or for a scheduler that was not
// prepared. Its files do not say which, but the count or the rate may show it.
unsigned count_updates(const LambdaLR* lambda, const Datum& saved,
                       std::optional<int64_t> python_ranks) {
  const auto steps = read_count<unsigned>(saved, "last_epoch");
  if (!python_ranks) {
    if (saved.find("steps_per_update") == nullptr) return steps;
    return steps / std::max(read_count<unsigned>(saved, "steps_per_update"), 1U);
  }
  if (*python_ranks < 2 || steps % *python_ranks != 0) return steps;
  const auto updates = static_cast<unsigned>(steps / *python_ranks);
  const auto initial = numbers_under(saved, "base_lrs");
  const auto last = numbers_under(saved, "_last_lr");
  if (lambda == nullptr || initial.empty() || last.empty()) return updates;
  const auto gives_last_rate = [&](int64_t count) {
    return std::abs((initial[0] * ScheduleAccess::factor(*lambda, count)) - last[0]) <=
           1e-9 * last[0];
  };
  return !gives_last_rate(updates) && gives_last_rate(steps) ? steps : updates;
}

Change plan_schedule(LRScheduler& scheduler, const Datum& saved, const SchedulerContext& context) {
  auto* lambda = dynamic_cast<LambdaLR*>(&scheduler);
  return [&scheduler, lambda, context, count = count_updates(lambda, saved, context.python_ranks),
          initial = numbers_under(saved, "base_lrs"), last = numbers_under(saved, "_last_lr")] {
    step_count(scheduler) = count;
    if (lambda != nullptr && !initial.empty()) ScheduleAccess::initial_rates(*lambda) = initial;
    for (const auto& managed : context.optimizers) {
      if (!drives(scheduler, managed->optimizer())) continue;
      auto& groups = managed->optimizer().param_groups();
      for (size_t group = 0; group < std::min(groups.size(), last.size()); ++group) {
        if (context.sets_rates) groups[group].options().set_lr(last[group]);
        if (group < initial.size())
          note_scaled_rate(managed->optimizer(), group, initial[group], last[group]);
      }
    }
  };
}

}  // namespace

Datum describe_scheduler(const ManagedScheduler& scheduler, int64_t steps_per_update) {
  if (auto* const* plateau = std::get_if<Plateau*>(&scheduler.scheduler())) {
    const PlateauState state = state_of(**plateau);
    return Datum::dict({{"best", double{*state.best}},
                        {"num_bad_epochs", *state.num_bad_epochs},
                        {"cooldown_counter", *state.cooldown_counter},
                        {"last_epoch", *state.last_epoch}});
  }
  LRScheduler& schedule = *std::get<LRScheduler*>(scheduler.scheduler());
  const int64_t count = step_count(schedule) * steps_per_update;
  const auto rates = current_rates(schedule);
  // Python's LambdaLR insists on the last key, and its other schedulers do not mind it.
  Datum described = Datum::dict({{"last_epoch", count},
                                 {"_step_count", count + 1},
                                 {"steps_per_update", steps_per_update},
                                 {"_last_lr", list_of(rates)},
                                 {"lr_lambdas", Datum::list(std::vector<Datum>(rates.size()))}});
  if (auto* lambda = dynamic_cast<LambdaLR*>(&schedule))
    described.add("base_lrs", list_of(ScheduleAccess::initial_rates(*lambda)));
  return described;
}

Change plan_scheduler(ManagedScheduler& scheduler, const Datum& saved,
                      const SchedulerContext& context, std::string_view subject) {
  auto* const* plateau = std::get_if<Plateau*>(&scheduler.scheduler());
  if ((plateau != nullptr) != (saved.find("best") != nullptr)) {
    fail("{}: only one of the two reduces the rate on a plateau", subject);
  }
  return [&scheduler, change = plateau != nullptr
                                   ? plan_plateau(**plateau, saved)
                                   : plan_schedule(*std::get<LRScheduler*>(scheduler.scheduler()),
                                                   saved, context)] {
    change();
    scheduler.catch_up();
  };
}

Datum describe_scaler(TrainingStep& step) {
  const ScalerSettings& settings = step.settings().scaler;
  const LossScaling::State state = step.scaling().state();
  return Datum::dict({{"scale", double{state.scale}},
                      {"growth_factor", settings.growth_factor},
                      {"backoff_factor", settings.backoff_factor},
                      {"growth_interval", settings.growth_interval},
                      {"_growth_tracker", state.clean_updates},
                      {"_backoff_tracker", state.overflows}});
}

Change plan_scaler(TrainingStep& step, const Datum& saved) {
  if (saved.keys().empty()) return [] {};  // Python's was switched off.
  const LossScaling::State state{.scale = static_cast<float>(saved.at("scale").number()),
                                 .clean_updates = read_count<int>(saved, "_growth_tracker"),
                                 .overflows = saved.find("_backoff_tracker") != nullptr
                                                  ? read_count<int>(saved, "_backoff_tracker")
                                                  : 0};
  if (!std::isfinite(state.scale) || state.scale <= 0)
    throw Malformed("its scale is {}", state.scale);
  return [&step, state] { step.scaling().restore(state); };
}

Datum describe_compression(TrainingStep& step, Snapshot& snapshot) {
  const auto hold_all = [&](const std::vector<at::Tensor>& tensors) {
    Datum list = Datum::list();
    for (const at::Tensor& tensor : tensors) list.add(snapshot.hold(tensor));
    return list;
  };
  Datum buckets = Datum::list();
  for (const auto& [index, state] : step.compression()) {
    buckets.add(Datum::dict({{"bucket", index},
                             {"reductions", state.reductions},
                             {"errors", hold_all(state.errors)},
                             {"rights", hold_all(state.rights)},
                             {"loss_scale", state.loss_scale}}));
  }
  return buckets.items().empty() ? Datum() : buckets;
}

Change plan_compression(TrainingStep& step, const Datum* saved) {
  PowerSgdStates states;
  for (const Datum& bucket : saved != nullptr ? saved->items() : std::vector<Datum>()) {
    states[bucket.at("bucket").integer()] = {.reductions = read_count<int>(bucket, "reductions"),
                                             .errors = read_tensors(bucket.at("errors")),
                                             .rights = read_tensors(bucket.at("rights")),
                                             .loss_scale = bucket.at("loss_scale").number()};
  }
  return [&step, states] { step.compression() = states; };
}

Datum describe_object(const Stateful& object, Snapshot& snapshot) {
  if (object.model) return dict_of(hold_tensors(state_tensors(object.model(), nullptr), snapshot));
  if (object.state_dict) return to_datum(object.state_dict(), snapshot);
  torch::serialize::OutputArchive archive;
  object.save(archive);
  return to_datum(archive, snapshot);
}

Change plan_object(const Stateful& object, const Datum& saved, std::string_view subject) {
  if (object.model) {
    Differences differences;
    const WeightLoad load(state_tensors(object.model(), nullptr), tensors_in(saved), differences);
    differences.require_none(subject);
    return [load] { load.apply(); };
  }
  if (object.load) return [&object, archive = to_archive(saved)] { object.load(*archive); };
  const StateDict state = to_state_dict(saved);
  try {
    if (object.check) object.check(state);
  } catch (const std::exception&) {
    fail("{}: it holds a value of another type. Register objects in the same order.", subject);
  }
  return [&object, state] { object.load_state_dict(state); };
}

c10::IValue pack_numbers(const std::vector<double>& numbers) {
  return at::tensor(numbers, at::kDouble);
}

c10::IValue pack_numbers(const std::vector<int64_t>& numbers) {
  return at::tensor(numbers, at::kLong);
}

void StateUnpacker::assign(at::Tensor& target, const at::Tensor& loaded) {
  if (!target.defined() || !loaded.defined()) {
    target = loaded;
    return;
  }
  const at::Tensor values = loaded.to(target.device());
  const bool fits = target.sizes() == values.sizes() && target.dtype() == values.dtype() &&
                    std::ranges::count(target.strides(), 0) == 0;
  // A vector that was filled with one tensor has several items for the same memory.
  if (fits && written_.insert(identity(target)).second) {
    target.detach().copy_(values);
  } else if (!fits || !target.equal(values)) {
    target = values;
  }
}

}  // namespace accel::detail
