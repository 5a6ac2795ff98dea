#include "checkpoint/state/generators.hpp"

#include <accel/detail/codec.hpp>

#include <random>

#include "checkpoint/state/values.hpp"
#include "state/random_streams.hpp"
#include "torch_internals/generators.hpp"

namespace accel::detail {
namespace {

constexpr const char* cpu_key = "torch_manual_seed";
// A list with an entry per GPU, of which a rank uses that of its own.
constexpr const char* gpu_key = "torch_cuda_manual_seed";

// The CPU's state, the GPU's, and the GPU's index.
using GeneratorStates = std::tuple<at::Tensor, at::Tensor, int64_t>;

at::Tensor present_state(c10::Device device) {
  return GeneratorState(default_generator(device)).state();
}

uint32_t checksum_of_state(const at::Tensor& state) {
  return checksum({static_cast<const char*>(state.const_data_ptr()), state.nbytes()});
}

// Returns an undefined tensor if `device` is a GPU and the rank was saved without one.
at::Tensor read_generator(const StoredCheckpoint& checkpoint, int64_t rank, c10::Device device) {
  return checkpoint.read(generator_file(rank), [&](const Datum& saved) {
    const Datum* entry = device.is_cpu() ? &saved.at(cpu_key) : saved.find(gpu_key);
    if (!device.is_cpu()) {
      if (entry == nullptr || entry->items().empty()) return at::Tensor();
      entry = &entry->items()[std::min<int64_t>(device.index(), std::ssize(entry->items()) - 1)];
    }
    try {
      if (entry->stored()->bytes > present_state(device).numel())
        throw Malformed("its generator's state is too large");
      auto state = read_tensor(*entry->stored());
      default_generator(device).clone().set_state(state);
      return state;
    } catch (const c10::Error& error) {
      throw Malformed("LibTorch refuses its generator's state: {}", error.what_without_backtrace());
    }
  });
}

at::Tensor state_from_seed(c10::Device device, uint64_t seed) {
  at::Generator generator = default_generator(device).clone();
  generator.set_current_seed(seed);
  return generator.get_state();
}

at::Tensor choose_state(const StoredCheckpoint& checkpoint, int rank, c10::Device device) {
  const int64_t saved_ranks = std::max<int64_t>(checkpoint.ranks(), 1);
  at::Tensor state = read_generator(checkpoint, rank < saved_ranks ? rank : 0, device);
  if (!state.defined()) {  // A job that moves from CPUs to GPUs still repeats itself.
    return state_from_seed(device, checksum_of_state(choose_state(checkpoint, rank, at::kCPU)));
  }
  if (rank < saved_ranks) return state;
  // A rank that is new shares the stream of the others if they share one, and else gets its own.
  const at::Tensor last = read_generator(checkpoint, saved_ranks - 1, device);
  if (last.defined() && (device.is_cpu() ? share_one_stream(state, last) : state.equal(last)))
    return state;
  return state_from_seed(device, mix_seed(checksum_of_state(state), rank));
}

}  // namespace

std::string generator_bytes(c10::Device device) {
  const SharedStreamView shared;
  return encode(GeneratorStates(present_state(at::kCPU),
                                device.is_cpu() ? at::Tensor() : present_state(device),
                                device.index()));
}

// Accelerate restores LibTorch's generators only after Python's and NumPy's, so those get valid
// states.
Datum describe_generators(std::string_view bytes, Snapshot& snapshot) {
  const auto [of_cpu, of_gpu, index] = decode<GeneratorStates>(bytes);
  constexpr int64_t words = std::mt19937::state_size;
  std::mt19937 random(checksum_of_state(of_cpu));
  const auto draw = [&] {
    Shape state(words);
    std::ranges::generate(state, [&] { return static_cast<int64_t>(random()); });
    return state;
  };
  Shape python = draw();
  python.push_back(words);
  Datum described = Datum::dict(
      {{"step", 0},
       {"random_state", Datum::tuple({3, tuple_of(python), {}})},
       {"numpy_random_seed", Datum::tuple({"MT19937", tuple_of(draw()), words, 0, 0.0})},
       {cpu_key, snapshot.hold(of_cpu)}});
  if (of_gpu.defined()) {
    described.add(gpu_key, Datum::list(std::vector<Datum>(index + 1, snapshot.hold(of_gpu))));
  }
  return described;
}

Change plan_generators(const StoredCheckpoint& checkpoint, int rank, c10::Device device) {
  std::vector<GeneratorState> states;
  states.emplace_back(default_generator(at::kCPU), choose_state(checkpoint, rank, at::kCPU));
  if (!device.is_cpu()) {
    states.emplace_back(default_generator(device), choose_state(checkpoint, rank, device));
  }
  return [states] {
    const RandomScope shared(RandomScope::Kind::Shared);
    for (const GeneratorState& state : states) state.restore();
  };
}

}  // namespace accel::detail
