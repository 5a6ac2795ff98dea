// The part of the facade that decides which ranks draw the same random numbers.
#include "api/randomness.hpp"

#include <accel/accelerator.hpp>

#include "device/gpus.hpp"
#include "state/random_streams.hpp"
#include "torch_internals/generators.hpp"
#include "torch_internals/random_operators.hpp"
#include "torch_internals/tensors.hpp"

namespace accel {
namespace {

using detail::RandomScope;

// `nn::init::orthogonal_(model->layer->weight)` draws a matrix of its own, under a NoGradGuard.
bool initialises(const at::Tensor& target, const at::Tensor& weight) {
  if (detail::storage_identity(target) == detail::storage_identity(weight)) return true;
  return detail::is_in_member_statement() && !at::GradMode::is_enabled() && target.dim() == 2 &&
         weight.dim() >= 2 && target.size(0) == weight.size(0) && target.numel() == weight.numel();
}

// Replicas must stay equal wherever the program initialises their weights.
void fill_weights_alike(const at::Tensor& target, c10::function_ref<void()> fill) {
  const detail::Runtime* runtime = detail::live_runtime();
  std::optional<RandomScope> shared;
  if (runtime != nullptr && runtime->thread == std::this_thread::get_id() &&
      detail::draws_own_numbers() &&
      std::ranges::any_of(runtime->parallel->weights.all(), [&](const auto* weight) {
        return initialises(target, weight->tensor());
      })) {
    shared.emplace(RandomScope::Kind::Shared);
  }
  fill();
}

// Gives all ranks rank 0's state, and returns this rank's own if that was another.
std::optional<detail::GeneratorState> adopt_first_state(detail::Communicator& ranks,
                                                        c10::Device device) {
  detail::GeneratorState own(detail::default_generator(device));
  const at::Tensor first = own.state().clone();
  ranks.broadcast(first, 0);
  if (device.is_cpu() ? detail::share_one_stream(first, own.state()) : first.equal(own.state()))
    return std::nullopt;
  detail::GeneratorState(own.generator(), first).restore();
  return own;
}

}  // namespace

void detail::start_randomness(const Runtime& runtime) {
  if (runtime.job.world->size() == 1) return;
  start_random_streams(runtime.job.state.mesh, runtime.job.state.device);
  watch_random_operators();
  observe_random_fills(fill_weights_alike);
}

void detail::stop_randomness() {
  observe_random_fills(nullptr);
  stop_random_streams();
}

void set_seed(uint64_t seed, SeedOptions options) {
  if (options.device_specific) seed += Accelerator::instance().state().mesh.data_rank();
  const RandomScope shared(RandomScope::Kind::Shared);
  torch::manual_seed(seed);
  for (int index = 0; detail::gpus() != nullptr && index < detail::gpus()->count(); ++index) {
    detail::seed_generator({detail::gpus()->type(), static_cast<c10::DeviceIndex>(index)}, seed);
  }
  if (options.deterministic) at::globalContext().setDeterministicAlgorithms(true, false);
}

Scope Accelerator::shared_random(detail::CallSite site) {
  const detail::AtCallSite here(site);
  detail::Communicator& ranks = *runtime().job.world;
  ranks.require_same("shared_random()");
  auto shared = std::make_shared<RandomScope>(RandomScope::Kind::Shared);
  std::vector own_states{adopt_first_state(ranks, c10::kCPU)};
  if (!device().is_cpu()) own_states.push_back(adopt_first_state(ranks, device()));
  return Scope([shared, own_states]() mutable {
    for (const auto& state : own_states) {
      if (state) state->restore();
    }
    shared.reset();
  });
}

}  // namespace accel
