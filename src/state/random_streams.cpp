#include "state/random_streams.hpp"

#include <mutex>
#include <vector>

#include "base/integers.hpp"

namespace accel::detail {
namespace {

constexpr int count_shift = 32;
constexpr uint64_t seed_bits = (uint64_t{1} << count_shift) - 1;
// An own stream has this in place of a seed, which shows whether the program has seeded it since.
constexpr uint64_t own_stream_mark = 0x9d6f776e;

bool is_own(const CpuGeneratorState& state) {
  return (state.engine.seed_ & seed_bits) == own_stream_mark;
}

class Streams {
 public:
  Streams(const Mesh& mesh, c10::Device device) : mesh_(mesh), device_(device) {}

  [[nodiscard]] bool has_scopes() const { return !scopes_.empty(); }
  [[nodiscard]] const std::optional<GlobalGenerators>& suspended_shared() const { return shared_; }

  [[nodiscard]] GlobalGenerators current() const {
    return {.cpu = CpuGeneratorState::current(),
            .gpu = device_.is_cpu() ? std::nullopt
                                    : std::optional(GeneratorState(default_generator(device_)))};
  }

  void open(const RandomScope* scope, RandomScope::Kind kind) {
    scopes_.emplace_back(scope, kind);
    renew();
  }

  void close(const RandomScope* scope) {
    const bool was_newest = !scopes_.empty() && scopes_.back().first == scope;
    std::erase_if(scopes_, [&](const auto& entry) { return entry.first == scope; });
    if (was_newest) renew();
  }

  void renew() {
    return_to_shared();
    if (scopes_.empty() || scopes_.back().second == RandomScope::Kind::Shared) return;
    is_per_stage_ = scopes_.back().second == RandomScope::Kind::Stage;
    start_own();
  }

  void return_to_shared() {
    if (const auto shared = shared_after(current())) shared->install();
    shared_.reset();
  }

  // The shared stream to go on with after `own`. Unset if the generators hold the shared stream
  // already, as they also do once the program has seeded them.
  [[nodiscard]] std::optional<GlobalGenerators> shared_after(const GlobalGenerators& own) const {
    if (!shared_ || !is_own(own.cpu)) return std::nullopt;
    // All stages count alike, also those that draw nothing.
    const bool was_used = is_per_stage_ || own.cpu.engine.next_ != 0 ||
                          (own.gpu && !own.gpu->state().equal(first_gpu_state_));
    GlobalGenerators shared = *shared_;
    uint64_t& field = shared.cpu.engine.seed_;
    // The program may have restored an earlier own stream, and with it that one's count.
    const uint64_t count = std::max(field, own.cpu.engine.seed_) >> count_shift;
    field = ((count + (was_used ? 1 : 0)) << count_shift) | (field & seed_bits);
    return shared;
  }

 private:
  void start_own() {
    const at::mt19937_data_pod& shared = shared_.emplace(current()).cpu.engine;
    uint64_t seed = mix_seed(shared.seed_, shared.next_);
    for (const uint32_t word : std::span(shared.state_).last(4)) seed = mix_seed(seed, word);
    seed = mix_seed(seed, mesh_.data_rank());
    if (is_per_stage_) seed = mix_seed(seed, mesh_.coordinate(Axis::Pipeline));

    // Seeding would keep only 32 bits, so a long job would meet streams twice.
    CpuGeneratorState own{.engine = {.seed_ = (shared.seed_ & ~seed_bits) | own_stream_mark,
                                     .left_ = 1,
                                     .seeded_ = true,
                                     .next_ = 0,
                                     .state_ = {}}};
    for (size_t word = 0; word < own.engine.state_.size(); ++word)
      own.engine.state_[word] = static_cast<uint32_t>(mix_seed(seed, word));
    own.install();
    if (device_.is_cpu()) return;
    seed_generator(device_, seed);
    first_gpu_state_ = GeneratorState(default_generator(device_)).state();
  }

  Mesh mesh_;
  c10::Device device_;
  std::vector<std::pair<const RandomScope*, RandomScope::Kind>> scopes_;
  std::optional<GlobalGenerators> shared_;  // The shared stream, while an own one is in use.
  bool is_per_stage_ = false;
  at::Tensor first_gpu_state_;
};

// Any thread may call a model.
std::mutex streams_mutex;
std::optional<Streams> job_streams;

}  // namespace

void start_random_streams(const Mesh& mesh, c10::Device device) {
  const std::scoped_lock lock(streams_mutex);
  if (mesh.data_size() > 1 || mesh.size(Axis::Pipeline) > 1) job_streams.emplace(mesh, device);
}

void stop_random_streams() {
  const std::scoped_lock lock(streams_mutex);
  if (job_streams) job_streams->return_to_shared();
  job_streams.reset();
}

uint64_t shared_seed() {
  const SharedStreamView shared;
  return CpuGeneratorState::current().engine.seed_ & seed_bits;
}

bool draws_own_numbers() {
  const std::scoped_lock lock(streams_mutex);
  return job_streams && job_streams->suspended_shared();
}

bool share_one_stream(const at::Tensor& state, const at::Tensor& other) {
  constexpr auto seed_field = static_cast<int64_t>(sizeof(uint64_t));
  return state.slice(0, seed_field).equal(other.slice(0, seed_field));
}

RandomScope::RandomScope(Kind kind) {
  const std::scoped_lock lock(streams_mutex);
  if (!job_streams) return;
  // Recomputation restores the stream of the first run, whichever scopes have ended since.
  if (kind == Kind::Call && (job_streams->has_scopes() || is_own(CpuGeneratorState::current())))
    return;
  job_streams->open(this, kind);
  is_open_ = true;
}

// NOLINTNEXTLINE(bugprone-exception-escape): it only puts back a generator's own earlier state.
RandomScope::~RandomScope() {
  if (!is_open_) return;
  const std::scoped_lock lock(streams_mutex);
  if (job_streams) job_streams->close(this);
}

void RandomScope::renew() {
  const std::scoped_lock lock(streams_mutex);
  if (job_streams) job_streams->renew();
}

SharedStreamView::SharedStreamView() {
  const std::scoped_lock lock(streams_mutex);
  if (!job_streams || !job_streams->suspended_shared()) return;
  GlobalGenerators own = job_streams->current();
  const auto shared = job_streams->shared_after(own);
  if (!shared) return;
  own_ = std::move(own);
  shared->install();
}

SharedStreamView::~SharedStreamView() {
  if (own_) own_->install();
}

}  // namespace accel::detail
