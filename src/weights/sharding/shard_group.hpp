#pragma once

#include <memory>

#include "state/job.hpp"
#include "torch_internals/storage_guard.hpp"
#include "weights/layout.hpp"
#include "weights/sharding/gatherer.hpp"
#include "weights/sharding/shard_exchange.hpp"

namespace accel::detail {

/// The ranks that hold the shards of one copy of each model.
struct ShardGroup {
  ShardGroup(const Job& job, bool overlap, Gatherer::Settings prefetch,
             ShardExchange::Handlers handlers)
      : groups(job.groups),
        device(job.state.device),
        shard_device(job.shard_device),
        transfers(job, overlap),
        exchange(groups.shard, transfers, std::move(handlers)),
        gatherer(exchange, transfers, device, prefetch) {}

  /// Uninitialised memory for a shard, on the device where shards are kept.
  [[nodiscard]] at::Tensor allocate_like(const at::Tensor& part) const;
  /// A copy of a shard, on the device where shards are kept.
  [[nodiscard]] at::Tensor make_shard(const at::Tensor& part) const;
  /// Collective, after shards have been written to. No rank may read them until all are done.
  void finish_writing(std::string_view call);

  Groups groups;
  c10::Device device;
  c10::Device shard_device;
  TransferQueue transfers;
  ShardExchange exchange;
  Gatherer gatherer;
  /// Some shards lie in shared memory, where other ranks read them without asking.
  bool shares_memory = false;
  /// Under hybrid sharding, inside an accumulation window: each replica has its own gradients.
  bool replicas_gradients_differ = false;
};

/// Stands in for the memory of a unit's last member. Each operation on its tensor, or on a view of
/// it, first gathers the unit. An operation that writes is collective, and throws unless all ranks
/// write the same values.
class GatherOnUse : public StorageGuard {
 public:
  /// `subject` reads like "weight fc.bias".
  GatherOnUse(const std::shared_ptr<ShardGroup>& group, std::shared_ptr<Unit> unit, Layout layout,
              std::string subject);

  /// Call it once. The tensor keeps this guard alive.
  at::Tensor make_stand_in();

  bool intercept(Operation& operation) override;
  void open(bool writes) override;
  void keep_writes() override { keep(*open_group_, unit_->whole(member_)); }
  void close(bool may_have_written) noexcept override;

 protected:
  [[nodiscard]] std::shared_ptr<ShardGroup> lock_group() const;
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const Unit& unit() const { return *unit_; }
  [[nodiscard]] const PartedTensor& member() const { return unit_->members[member_].tensor; }

 private:
  /// Stores this rank's part of the values that all ranks have written.
  virtual void store(const at::Tensor& shard, const at::Tensor& all) const = 0;
  /// Whether other replicas may rightly hold, and so write, other values.
  [[nodiscard]] virtual bool differs_by_replica(const ShardGroup& /*group*/) const { return false; }
  void keep(ShardGroup& group, const at::Tensor& all) const;

  std::weak_ptr<ShardGroup> group_;
  std::shared_ptr<Unit> unit_;
  size_t member_;
  Layout layout_;
  std::string subject_;
  std::shared_ptr<ShardGroup> open_group_;
  int depth_ = 0;
};

}  // namespace accel::detail
