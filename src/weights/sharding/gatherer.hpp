#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <vector>

#include "config/settings.hpp"
#include "weights/sharding/shard_exchange.hpp"
#include "weights/sharding/unit.hpp"

namespace accel::detail {

/// Keeps whole the units that are in use, in a few reused buffers. Those are the current one, the
/// one before it, the units around them, and one that is prefetched.
class Gatherer {
 public:
  struct Settings {
    bool forward_prefetch = false;
    BackwardPrefetch backward_prefetch = BackwardPrefetch::NO_PREFETCH;
  };

  Gatherer(ShardExchange& exchange, TransferQueue& transfers, c10::Device device, Settings settings)
      : exchange_(exchange), transfers_(transfers), device_(device), settings_(settings) {}

  /// All ranks must make their units in one order.
  std::shared_ptr<Unit> make_unit();

  /// Returns when the unit is whole. It stays so while `pins` is above 0.
  void acquire(const std::shared_ptr<Unit>& unit, bool for_writing);
  /// For the exchange: sends this rank's parts, and takes the others' if it has asked.
  void serve(int64_t id);
  /// For the exchange. Null for a gradient's unit, which must not be gathered on a guess.
  [[nodiscard]] std::shared_ptr<Unit> hold(int64_t id) const;

  /// For when an exception is destroying a model: keeps all units until `release_kept`, since the
  /// other ranks go on asking for them until they learn of the failure.
  void keep_units();
  void release_kept() { kept_.clear(); }

  /// For when the shards have changed, or the weights are not needed for a while.
  void evict(const Unit& unit);
  void evict_all();

  void set_in_backward(bool in_backward);
  void on_gradient();

 private:
  void evict_if(const std::function<bool(const Unit&)>& condition);
  void make_room_for(const Unit& unit);
  /// Returns the unit's id if it must be gathered, and else `none`.
  int64_t reserve(const std::shared_ptr<Unit>& unit, bool for_writing = false);
  at::Tensor take_buffer(int64_t bytes);
  /// Notes that the unit is needed anew, and returns the one that followed it last time.
  std::shared_ptr<Unit> predict_after(const Unit& unit);

  ShardExchange& exchange_;
  TransferQueue& transfers_;
  c10::Device device_;
  Settings settings_;
  std::map<int64_t, std::weak_ptr<Unit>> units_;
  int64_t units_made_ = 0;
  std::vector<std::shared_ptr<Unit>> kept_;
  std::vector<std::shared_ptr<Unit>> resident_;
  std::vector<at::Tensor> free_buffers_;
  int64_t clock_ = 0;

  bool in_backward_ = false;
  /// The direction and the last two units needed. Two tell the uses of a tied weight apart.
  using Trail = std::tuple<bool, int64_t, int64_t>;
  Trail trail_{false, ShardExchange::none, ShardExchange::none};
  std::map<Trail, std::weak_ptr<Unit>> successors_;
  std::weak_ptr<Unit> after_gradient_;
};

}  // namespace accel::detail
