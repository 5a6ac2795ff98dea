#include "parallel/parallelism.hpp"

#include "base/report.hpp"

namespace accel::detail {
namespace {

constexpr int64_t mebibyte = 1 << 20;

// On one host's CPUs, backward and the traffic would only take turns on the same cores. A copy
// through host memory holds up the thread that launches a GPU's work.
bool wants_overlap(const Communicator& ranks, const Settings& settings, c10::Device device) {
  const bool gains = device.is_cpu() ? ranks.spans_hosts() : ranks.queues_work();
  return ranks.size() > 1 && settings.overlap_communication.value_or(gains);
}

GradientReducer::Settings choose_traffic(const Job& job, const Settings& settings) {
  constexpr double largest_cap = 1e9;  // Keeps "no limit" within an integer.
  Communicator& ranks = *job.groups.gradient;
  const c10::Device device = job.state.device;
  bool overlap = wants_overlap(ranks, settings, device);
  if (overlap && device.is_cpu() &&
      ranks.all_reduce_number(ranks.allows_threads() ? 1 : 0, ReduceOp::Min) == 0) {
    if (settings.overlap_communication) {
      fail(
          "overlap_communication needs MPI_THREAD_MULTIPLE. Ask for it in MPI_Init_thread(), or "
          "leave the option unset.");
    }
    overlap = false;
  }
  return {.bucket_bytes =
              static_cast<int64_t>(std::min(settings.bucket_cap_mb, largest_cap) * mebibyte),
          .overlap = overlap,
          .device = device};
}

std::optional<Sharding::Settings> for_sharding(const Job& job, const Settings& settings,
                                               GradientReducer::Settings traffic) {
  if (!job.groups.shard) return std::nullopt;
  const bool is_remote = job.groups.shard->spans_hosts();
  const bool overlap =
      traffic.overlap && wants_overlap(*job.groups.shard, settings, traffic.device);
  using enum LowPrecisionForm::Readers;
  return Sharding::Settings{
      .stage = zero_stage(settings.sharding.strategy),
      .low_precision = ModelPlanner::low_precision(settings),
      .readers = settings.amp_level == AmpLevel::O2 ? Most : Autocast,
      .overlap = overlap,
      .batch_bytes =
          [is_remote, traffic](int64_t model_bytes) {
            if (!traffic.device.is_cpu()) return traffic.bucket_bytes;
            // On one host there is little latency to hide, and a gradient is best sent from the
            // cache.
            return is_remote ? overlapped_bucket_bytes(model_bytes, traffic.bucket_bytes)
                             : std::min(traffic.bucket_bytes, mebibyte);
          },
      .prefetch = {.forward_prefetch = settings.sharding.forward_prefetch.value_or(overlap),
                   .backward_prefetch = settings.sharding.backward_prefetch.value_or(
                       overlap ? BackwardPrefetch::BACKWARD_PRE : BackwardPrefetch::NO_PREFETCH)}};
}

// Ranks would not launch buckets and gathers in one order, without which NCCL can deadlock.
GradientReducer::Settings for_buckets(const Job& job, GradientReducer::Settings traffic) {
  const bool has_other_traffic = job.groups.shard || job.groups.model->size() > 1;
  if (has_other_traffic && !traffic.device.is_cpu()) traffic.overlap = false;
  return traffic;
}

// These buckets start at fixed points among the reduce-scatters, so in one order on all ranks.
// Offloaded ones would need a thread, which must not use NCCL.
GradientReducer::Settings for_replicas(const Job& job, const Settings& settings,
                                       GradientReducer::Settings traffic) {
  traffic.overlap = traffic.overlap && job.groups.replicate && job.shard_device == traffic.device &&
                    wants_overlap(*job.groups.replicate, settings, traffic.device);
  traffic.device = job.shard_device;
  return traffic;
}

}  // namespace

Parallelism::Parallelism(const Job& job, const Settings& settings)
    : Parallelism(job, settings, choose_traffic(job, settings)) {}

Parallelism::Parallelism(const Job& job, const Settings& settings,
                         GradientReducer::Settings traffic)
    : weights(job, for_sharding(job, settings, traffic)),
      data(weights, for_buckets(job, traffic), for_replicas(job, settings, traffic)),
      models(weights, settings) {}

void require_no_model_parallelism(const Job& job, std::string_view call) {
  if (job.groups.model->size() > 1)
    fail("{} does not work with a tp_size, pp_size, cp_size or sp_size above 1", call);
}

}  // namespace accel::detail
