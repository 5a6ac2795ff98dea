#include "weights/sharding/sharded_gradient.hpp"

#include "base/report.hpp"
#include "torch_internals/interception.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {

class ShardedGradient::Guard final : public GatherOnUse {
 public:
  explicit Guard(const ShardedGradient& owner)
      : GatherOnUse(owner.group_, owner.unit_, owner.weight_.layout(),
                    "gradient of " + owner.weight_.name()),
        shared_(owner.shared_) {}

  // zero_grad() is no collective call.
  bool intercept(Operation& operation) override {
    const bool zeroes = operation.name() == "aten::zero_" &&
                        operation.arguments()[0].toTensor().numel() == member().elements;
    if (!zeroes) return GatherOnUse::intercept(operation);
    if (const at::Tensor shard(shared_->shard.lock()); shard.defined()) shard.zero_();
    ++shared_->changes;
    shared_->was_left_nonzero = false;
    lock_group()->gatherer.evict(unit());
    operation.answer(operation.arguments()[0]);
    return true;
  }

 private:
  void store(const at::Tensor& values, const at::Tensor& all) const override {
    const at::Tensor shard(shared_->shard.lock());
    if (shard.defined()) shard.detach().copy_(values);
    shared_->was_left_nonzero = all.any().item<bool>();
  }

  [[nodiscard]] bool differs_by_replica(const ShardGroup& group) const override {
    return group.replicas_gradients_differ;
  }

  std::shared_ptr<Shared> shared_;
};

ShardedGradient::ShardedGradient(const Weight& weight, const std::shared_ptr<ShardGroup>& group)
    : weight_(weight), group_(group), unit_(group->gatherer.make_unit()) {
  unit_->add(weight.layout(), {});
  unit_->find_gradient = [shared = shared_, name = weight.name()](Communicator& ranks) {
    const at::Tensor shard(shared->shard.lock());
    const auto [least, most] =
        std::ranges::minmax(ranks.all_gather_number(shard.defined() ? shared->changes : -1));
    if (least < 0 || least != most) {
      fail(
          "a rank reads the sharded gradient of {}, but another rank has gone ahead and changed or "
          "cleared its shard. Read it on all ranks, or before optimizer.step().",
          name);
    }
    return untracked(shard);
  };
  make_placeholder();
}

ShardedGradient::~ShardedGradient() {
  if (guard_of(weight_.tensor().grad())) weight_.tensor().mutable_grad().reset();
}

void ShardedGradient::make_placeholder() {
  placeholder_ = std::make_shared<Guard>(*this)->make_stand_in();
}

void ShardedGradient::copy_foreign_placeholder() const {
  at::Tensor& gradient = weight_.tensor().mutable_grad();
  if (guard_of(gradient) && !gradient.is_alias_of(placeholder_)) gradient = gradient.clone();
}

void ShardedGradient::hide() {
  if (unit_->buffer.defined()) group_->gatherer.evict(*unit_);
  at::Tensor& gradient = weight_.tensor().mutable_grad();
  const bool was_cleared =
      shown_.defined() &&
      (!gradient.defined() || storage_identity(gradient) != storage_identity(shown_));
  shown_.reset();
  if (guard_of(gradient)) gradient.reset();
  if (!was_cleared) return;
  weight_.local().mutable_grad().reset();
  if (!is_referenced_elsewhere(placeholder_)) return;
  // Otherwise the program's handle would silently show the next gradient.
  revoke(placeholder_.storage().getWeakStorageImpl(),
         fmt::format("this sharded gradient of {} has been cleared. Clone it before zero_grad().",
                     weight_.name()));
  make_placeholder();
}

void ShardedGradient::show() {
  const at::Tensor& shard = weight_.local().grad();
  if (!shard.defined()) return;
  shared_->shard = shard.getIntrusivePtr();
  at::Tensor& gradient = weight_.tensor().mutable_grad();
  if (!gradient.defined()) gradient = placeholder_;
  shown_ = gradient;
}

}  // namespace accel::detail
