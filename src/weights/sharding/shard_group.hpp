#pragma once

#include <memory>

#include "weights/sharding/gatherer.hpp"
#include "weights/sharding/shard_exchange.hpp"
#include "weights/sharding/shard_layout.hpp"

namespace accel::detail {

/// The ranks that divide one copy of each model.
struct ShardGroup {
  ShardGroup(std::shared_ptr<Communicator> all, std::shared_ptr<Communicator> own,
             c10::Device own_device, c10::Device for_shards, bool overlap,
             Gatherer::Settings prefetch, std::function<void(std::span<const int64_t>)> reduce)
      : data_ranks(std::move(all)),
        device(own_device),
        shard_device(for_shards),
        exchange(std::move(own), device, overlap,
                 {.gather = [this](int64_t unit) { gatherer.serve(unit); },
                  .reduce = std::move(reduce)}),
        gatherer(exchange, device, prefetch) {}

  /// Collective, right after an operation has been opened on `data_ranks`. The whole of which
  /// `shard` is this rank's part.
  [[nodiscard]] at::Tensor gather_whole(const ShardLayout& layout, const at::Tensor& shard) const;

  /// A copy of this rank's part of a weight, where shards are kept.
  [[nodiscard]] at::Tensor make_shard(const at::Tensor& part) const;

  /// Collective, after shards have been written to. No rank may read them until all are done.
  void finish_writing(std::string_view call);

  std::shared_ptr<Communicator> data_ranks;
  c10::Device device;
  c10::Device shard_device;
  ShardExchange exchange;
  Gatherer gatherer;
};

/// Returns the tensor that stands for the unit's last member: each operation on that, or on a view
/// of it, first gathers the unit. An operation that writes to it is collective, and throws unless
/// all ranks write the same. It also writes to `rounded`, if that is defined.
at::Tensor gather_on_use(const std::shared_ptr<ShardGroup>& group,
                         const std::shared_ptr<Unit>& unit, const ShardLayout& layout,
                         const at::Tensor& rounded = {});

}  // namespace accel::detail
