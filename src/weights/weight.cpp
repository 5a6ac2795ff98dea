#include "weights/weight.hpp"

#include <atomic>

#include "torch_internals/tensors.hpp"
#include "weights/sharding/sharded_weight.hpp"

namespace accel::detail {

const at::Tensor& Weight::local() const { return sharded_ ? sharded_->shard() : tensor_; }

bool Weight::is_whole() const {
  return is_summoned_ || (!layout_.is_model_parallel() && (!sharded_ || sharded_->stays_whole()));
}

bool Weight::is_trained() const {
  return is_trained_ || (first_edition_ && *first_edition_ != edition());
}

// set_data() counts in no version, but gives the tensor another storage.
uint64_t Weight::edition() const {
  return version(tensor_) + std::hash<const void*>()(storage_identity(tensor_));
}

void Weight::scale_gradient(double factor) const {
  if (tensor_.grad().defined()) tensor_.grad().mul_(factor);
  if (!sharded_ || !local().grad().defined()) return;
  local().grad().mul_(factor);
  sharded_->gradient().note_change();
}

void Weight::drop_gradient() {
  tensor_.mutable_grad().reset();
  local().mutable_grad().reset();
  has_new_gradient_ = false;
  for (const auto& attachment : attachments_) {
    if (attachment) attachment->on_gradient_dropped();
  }
}

size_t Weight::count_attachment_kind() {
  static std::atomic<size_t> kinds = 0;
  return kinds++;
}

}  // namespace accel::detail
