#include "weights/sharding/shard_reducer.hpp"

#include <ATen/OpMathType.h>
#include <ATen/ops/from_blob.h>

#include "base/report.hpp"

namespace accel::detail {

int64_t ShardReducer::reduced_bytes(const Weight& weight) {
  const Layout& layout = weight.layout();
  return layout.slice_elements() *
         static_cast<int64_t>(c10::elementSize(at::toOpMathType(layout.dtype)));
}

std::shared_ptr<ShardedWeight> ShardReducer::find(int64_t id) const {
  const auto found = weights_.find(id);
  return found != weights_.end() ? found->second.lock() : nullptr;
}

void ShardReducer::add(const ShardedWeight& weight) {
  const int64_t bytes = reduced_bytes(weight.weight());
  if (waiting_bytes_ + bytes > batch_bytes_) flush();
  batch_.push_back(weight.id());
  waiting_bytes_ += bytes;
  if (waiting_bytes_ >= batch_bytes_) flush();
}

void ShardReducer::flush_all() {
  drop_batch();
  for (const auto& [id, weight] : weights_) batch_.push_back(id);
  flush();
}

void ShardReducer::drop_batch() {
  batch_.clear();
  waiting_bytes_ = 0;
}

void ShardReducer::flush() {
  waiting_bytes_ = 0;
  // Another rank may have asked for some of them already.
  std::erase_if(batch_, [&](int64_t id) {
    const auto weight = find(id);
    return !weight || !weight->has_unreduced_gradient();
  });
  group_.exchange.request_reduction(std::exchange(batch_, {}));
}

std::shared_ptr<void> ShardReducer::hold(std::span<const int64_t> ids) const {
  const auto held = std::make_shared<std::vector<std::shared_ptr<Weight>>>();
  for (const int64_t id : ids) {
    const auto sharded = find(id);
    if (!sharded) return nullptr;
    held->push_back(sharded->weight().shared_from_this());
  }
  return held;
}

// A rank that skipped the collective would pair its next one with the wrong one of the others.
PartedTensor ShardReducer::start_reduction(ShardedWeight& sharded) {
  const at::Tensor memory = listener_->before_reduction(sharded.weight());
  try {
    return sharded.start_reduction(memory);
  } catch (const std::exception&) {
    error_ = std::current_exception();
    const Layout& layout = sharded.weight().layout();
    return {.elements = layout.slice_elements(), .dtype = layout.dtype, .part = {}, .whole = {}};
  }
}

bool ShardReducer::serve(std::span<const int64_t> ids, bool is_scheduled) {
  std::vector<PartedTensor> tensors;
  std::vector<std::weak_ptr<ShardedWeight>> reduced;
  bool has_all = true;
  for (const int64_t id : ids) {
    const auto sharded = find(id);
    if (!sharded) {
      fail("another rank has a gradient for a sharded model whose handles this rank has dropped");
    }
    const bool sends = sharded->has_unreduced_gradient();
    has_all = has_all && sends;
    if (is_scheduled) {
      const Scheduled before{.weight = sharded,
                             .had_shard_gradient = sharded->shard().grad().defined(),
                             .had_new_gradient = sharded->weight().has_new_gradient()};
      scheduled_.try_emplace(id, before).first->second.has_sent |= sends;
    }
    tensors.push_back(start_reduction(*sharded));
    reduced.push_back(sharded);
  }
  group_.transfers.reduce(std::move(tensors), [this, reduced = std::move(reduced)] {
    for (const auto& weight : reduced) {
      if (const auto sharded = weight.lock()) listener_->after_reduction(sharded->weight());
    }
  });
  return has_all;
}

// In one process a weight that backward does not reach has no gradient, and optimizers skip it.
void ShardReducer::check_scheduled(bool some_lacked) {
  const auto scheduled = std::exchange(scheduled_, {});
  if (!some_lacked) return;
  group_.transfers.finish_all();
  std::vector<uint8_t> is_used;
  is_used.reserve(scheduled.size());
  for (const auto& [id, entry] : scheduled) is_used.push_back(entry.has_sent ? 1 : 0);
  group_.exchange.ranks().all_reduce(
      at::from_blob(is_used.data(), {std::ssize(is_used)}, at::kByte), ReduceOp::Max);
  auto verdict = is_used.begin();
  for (const auto& [id, entry] : scheduled) {
    const auto sharded = entry.weight.lock();
    if (*verdict++ != 0 || !sharded) continue;
    sharded->weight().set_has_new_gradient(entry.had_new_gradient);
    if (entry.had_shard_gradient) continue;
    sharded->shard().mutable_grad().reset();
    listener_->on_reduction_undone(sharded->weight());
  }
}

}  // namespace accel::detail
