// The part of the facade that lets ranks end at different times, or all at once.
#include <accel/accelerator.hpp>

#include <c10/util/ScopeExit.h>

#include "api/runtime.hpp"
#include "optim/optimizer_state.hpp"

namespace accel {
namespace {

using detail::TrainingCall;

template <typename Managed>
std::shared_ptr<Managed> find_managed(const detail::Registry<Managed>& registry, int64_t serial) {
  for (auto& managed : registry.all()) {
    if (managed->serial() == serial) return managed;
  }
  detail::fail(
      "another rank uses an optimizer or scheduler that this one has dropped. Prepare them before "
      "join_uneven_inputs(), and keep their handles.");
}

// Makes the other ranks' calls as a rank whose batches are empty. That keeps its weights, optimizer
// and schedule equal to theirs, and its shards updated.
class Follower {
 public:
  Follower(Accelerator& accelerator, detail::Runtime& runtime)
      : accelerator_(accelerator), runtime_(runtime) {}

  void repeat(const TrainingCall& call) {
    using enum TrainingCall::Kind;
    if (!call.in_micro_batch) micro_batch_.reset();
    switch (call.kind) {
      case Accumulate:
        micro_batch_.emplace(accelerator_.accumulate());
        break;
      case Backward:
        // The program may have cleared them through the module, which accel does not see.
        for (const at::Tensor& weight : weights_of(call)) weight.mutable_grad().reset();
        accelerator_.backward(at::zeros({}), 0.0);
        break;
      case ClipNorm:
        accelerator_.clip_grad_norm_(weights_of(call), call.numbers.at(0), call.numbers.at(1));
        break;
      case ClipValue:
        accelerator_.clip_grad_value_(weights_of(call), call.numbers.at(0));
        break;
      case Step:
        step(*find_managed(runtime_.optimizers, call.object), call.numbers);
        break;
      case ZeroGrad:
        find_managed(runtime_.optimizers, call.object)->zero_grad(call.flag);
        break;
      case SchedulerStep:
        find_managed(runtime_.schedulers, call.object)->advance();
        break;
      case ShouldStop:
        static_cast<void>(accelerator_.should_stop());
        break;
      case SaveState:
        accelerator_.save_state(call.folder, {.safe_serialization = call.flag});
        break;
    }
  }

 private:
  [[nodiscard]] std::vector<at::Tensor> weights_of(const TrainingCall& call) const {
    const auto all = runtime_.parallel->weights.all();
    std::vector<at::Tensor> weights;
    weights.reserve(call.parameters.size());
    for (const int64_t place : call.parameters) weights.push_back(all.at(place)->tensor());
    return weights;
  }

  // The program may set the rates by hand.
  static void step(detail::ManagedOptimizer& optimizer, const std::vector<double>& rates) {
    auto rate = rates.begin();
    for (auto& group : optimizer.optimizer().param_groups()) {
      if (detail::rate_of(group.options()) && rate != rates.end()) group.options().set_lr(*rate++);
    }
    optimizer.step();
  }

  Accelerator& accelerator_;
  detail::Runtime& runtime_;
  std::optional<Scope> micro_batch_;
};

}  // namespace

void Accelerator::join_uneven_inputs(const std::function<void()>& loop, detail::CallSite site) {
  const detail::AtCallSite here(site);
  detail::TrainingStep& step = *runtime().step;
  runtime().job.world->require_same("join_uneven_inputs()");
  require_no_model_parallelism(step.job(), "join_uneven_inputs()");
  if (step.is_joining() || step.local_steps() > 0 || step.in_micro_batch()) {
    detail::fail("join_uneven_inputs() cannot run inside itself, local_sgd() or accumulate()");
  }
  detail::Join join(*runtime().job.world);
  step.set_join(&join);
  const auto leave = c10::make_scope_exit([&] { step.set_join(nullptr); });
  loop();
  Follower follower(*this, runtime());
  while (const TrainingCall* call = join.follow()) follower.repeat(*call);
}

bool Accelerator::should_stop(detail::CallSite site) {
  const detail::AtCallSite here(site);
  detail::Runtime& own = runtime();
  if (!own.stop_signals) own.stop_signals.emplace();
  if (!own.step->window().is_at_boundary()) return false;
  own.step->announce({.kind = TrainingCall::Kind::ShouldStop});
  own.job.world->require_same("should_stop()");
  enum Answer : std::uint8_t { GoesOn, Stops, AwaitsUpdate };
  Answer answer = detail::StopSignals::has_come() ? Stops : GoesOn;
  if (own.step->awaits_update()) answer = AwaitsUpdate;
  const bool stops = std::ranges::max(own.job.world->all_gather_number(answer)) == Stops;
  if (stops) own.passes->keep_places();
  return stops;
}

}  // namespace accel
