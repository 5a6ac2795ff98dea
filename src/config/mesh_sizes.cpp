// The part of the settings that depends on the number of ranks.
#include <algorithm>

#include "base/report.hpp"
#include "config/settings.hpp"

namespace accel::detail {
namespace {

// The ranks on each host, if all hosts have as many and each host's are consecutive.
std::optional<int64_t> common_host_size(const std::vector<int64_t>& hosts) {
  const int64_t size = std::ranges::count(hosts, hosts.front());
  for (int64_t rank = 0; rank < std::ssize(hosts); ++rank) {
    const bool starts_host = rank == 0 || hosts[rank] != hosts[rank - 1];
    if (starts_host != (rank % size == 0)) return std::nullopt;
  }
  return std::ssize(hosts) % size == 0 ? std::optional(size) : std::nullopt;
}

int choose_shard_size(const ShardingSettings& settings, const std::vector<int64_t>& hosts) {
  const int64_t ranks = std::ssize(hosts);
  int64_t size = ranks;
  if (settings.strategy == ShardingStrategy::NO_SHARD) {
    size = 1;
  } else if (settings.shard_size > 1) {
    size = settings.shard_size;
  } else if (settings.replicate_size > 1) {
    size = std::max<int64_t>(ranks / settings.replicate_size, 1);
  } else if (settings.strategy >= ShardingStrategy::HYBRID_SHARD) {
    const auto per_host = common_host_size(hosts);
    if (!per_host) {
      fail(
          "hybrid sharding shards a model within each host, but the hosts do not all hold the "
          "same number of consecutive ranks. Set dp_shard_size.");
    }
    size = *per_host;
  }
  if (ranks % size != 0) {
    fail("dp_shard_size is {}, which does not divide the {} data-parallel rank(s)", size, ranks);
  }
  if (settings.replicate_size > 1 && settings.replicate_size * size != ranks) {
    fail("dp_replicate_size {} x dp_shard_size {} does not match the {} data-parallel rank(s)",
         settings.replicate_size, size, ranks);
  }
  return static_cast<int>(size);
}

}  // namespace

std::array<int, 5> choose_mesh(const ShardingSettings& sharding, const ModelParallelSettings& model,
                               const std::vector<int64_t>& hosts) {
  const int64_t ranks = std::ssize(hosts);
  int64_t data_ranks = ranks;
  for (const int64_t size : {model.pipeline_size, model.tensor_size, model.sequence_ranks()}) {
    if (data_ranks % size != 0) {
      fail(
          "pp_size {} x tp_size {}{} does not divide the job's {} rank(s). Launch a multiple of "
          "that.",
          model.pipeline_size, model.tensor_size,
          model.sequence_ranks() > 1
              ? fmt::format(" x {} {}", model.sequence_key(), model.sequence_ranks())
              : "",
          ranks);
    }
    data_ranks /= size;
  }
  std::vector<int64_t> of_data_ranks(data_ranks);
  for (int64_t rank = 0; rank < data_ranks; ++rank)
    of_data_ranks[rank] = hosts[rank * model.tensor_size * model.sequence_ranks()];
  const int shards = choose_shard_size(sharding, of_data_ranks);
  return {static_cast<int>(model.pipeline_size), static_cast<int>(of_data_ranks.size()) / shards,
          shards, static_cast<int>(model.tensor_size), static_cast<int>(model.sequence_ranks())};
}

}  // namespace accel::detail
