#include "support/gpu/recording.hpp"

#include <c10/util/ScopeExit.h>

#include <ranges>

#include "support/gpu/simulated_gpu.hpp"
#include "torch_internals/generators.hpp"
#include "torch_internals/streams.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::tests {
namespace {

thread_local SimulatedRecording* recording_in_progress = nullptr;

}  // namespace

SimulatedRecording::SimulatedRecording(c10::function_ref<void()> work) {
  const c10::Device device(simulated_type);
  TORCH_CHECK(detail::current_stream(device).id() != 0, "the default stream cannot be captured");
  const detail::GeneratorState random(detail::default_generator(device));
  recording_in_progress = this;
  const auto undo = c10::make_scope_exit([&] {
    recording_in_progress = nullptr;
    for (const auto& [tensor, before] : std::views::reverse(overwritten_))
      reach(tensor, /*writes=*/true, "a capture").copy_(before);
    overwritten_.clear();
    random.restore();
  });
  work();
}

void SimulatedRecording::replay() {
  const c10::impl::ExcludeDispatchKeyGuard kernels_only(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  for (const auto& launch : launches_) launch();
}

SimulatedRecording* SimulatedRecording::in_progress() { return recording_in_progress; }

void SimulatedRecording::add(const std::vector<at::Tensor>& written,
                             c10::function_ref<std::function<void()>()> run) {
  recording_in_progress = nullptr;
  const auto go_on = c10::make_scope_exit([this] { recording_in_progress = this; });
  for (const at::Tensor& tensor : written)
    overwritten_.emplace_back(detail::untracked(tensor),
                              reach(tensor, /*writes=*/false, "a capture").clone());
  launches_.push_back(run());
}

}  // namespace accel::tests
