#include "weights/sharding/gatherer.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "base/phases.hpp"
#include "base/report.hpp"

namespace accel::detail {
namespace {

constexpr int64_t none = ShardExchange::none;

}  // namespace

std::shared_ptr<Unit> Gatherer::make_unit() {
  std::erase_if(units_, [](const auto& entry) { return entry.second.expired(); });
  std::erase_if(successors_, [](const auto& entry) { return entry.second.expired(); });
  auto unit = std::make_shared<Unit>();
  unit->id = units_made_++;
  units_[unit->id] = unit;
  return unit;
}

void Gatherer::acquire(const std::shared_ptr<Unit>& unit, bool for_writing) {
  if (for_writing && unit->is_mapped) evict(*unit);
  if (unit->last_use == 0) {
    auto next = unit->find_gradient ? nullptr : predict_after(*unit);
    if (in_backward_ && settings_.backward_prefetch == BackwardPrefetch::BACKWARD_POST) {
      after_gradient_ = next;
    }
    const bool prefetches = in_backward_
                                ? settings_.backward_prefetch == BackwardPrefetch::BACKWARD_PRE
                                : settings_.forward_prefetch;
    make_room_for(*unit);
    const int64_t now = reserve(unit, for_writing);
    const int64_t later = prefetches ? reserve(next) : none;
    if (now != none || later != none) exchange_.request_units(now, later);
    const InPhase waiting(Phase::Communication);
    if (unit->arrival.valid()) unit->arrival.get();
  }
  unit->last_use = ++clock_;
}

std::shared_ptr<Unit> Gatherer::predict_after(const Unit& unit) {
  successors_[trail_] = units_[unit.id];
  trail_ = {in_backward_, std::get<2>(trail_), unit.id};
  const auto found = successors_.find(trail_);
  return found != successors_.end() ? found->second.lock() : nullptr;
}

void Gatherer::on_gradient() {
  const int64_t later = reserve(std::exchange(after_gradient_, {}).lock());
  if (later != none) exchange_.request_units(none, later);
}

// The unit before stays, because operations of two neighbours often interleave at their border,
// and a recurrent model alternates between a few.
void Gatherer::make_room_for(const Unit& unit) {
  const auto may_go = [&](const Unit& other) {
    return &other != &unit && std::ranges::count(unit.enclosing, other.id) == 0;
  };
  int64_t newest = 0;
  for (const auto& other : resident_) {
    if (may_go(*other)) newest = std::max(newest, other->last_use);
  }
  evict_if([&](const Unit& other) {
    return may_go(other) && (other.last_use == 0 || other.last_use < newest);
  });
}

int64_t Gatherer::reserve(const std::shared_ptr<Unit>& unit, bool for_writing) {
  if (!unit) return none;
  if (!unit->buffer.defined()) {
    if (unit->shared && !for_writing) {
      unit->map();
    } else {
      unit->buffer = take_buffer(unit->bytes);
      unit->awaits_gather = !unit->copy_from_home();
    }
    resident_.push_back(unit);
  }
  return unit->awaits_gather ? unit->id : none;
}

// The smallest that fits. If none does, the largest is replaced, so their number never grows beyond
// what was in use at once.
at::Tensor Gatherer::take_buffer(int64_t bytes) {
  std::ranges::sort(free_buffers_, {}, &at::Tensor::numel);
  const auto fitting = std::ranges::lower_bound(free_buffers_, bytes, {}, &at::Tensor::numel);
  if (fitting != free_buffers_.end()) {
    auto buffer = *fitting;
    free_buffers_.erase(fitting);
    return buffer;
  }
  if (!free_buffers_.empty()) free_buffers_.pop_back();
  const c10::InferenceMode outlives_inference(false);
  return at::empty({bytes}, at::dtype(at::kByte).device(device_));
}

void Gatherer::serve(int64_t id) {
  const auto unit = units_[id].lock();
  if (!unit) {
    fail(
        "another rank is using a sharded model that this rank has destroyed. Keep it until all "
        "ranks are done with it, for example until after wait_for_everyone().");
  }
  const bool receives = unit->awaits_gather;
  std::vector<PartedTensor> tensors;
  for (size_t index = 0; index < unit->members.size(); ++index) {
    tensors.push_back(unit->members[index].tensor);
    if (unit->find_gradient) tensors.back().part = unit->find_gradient(exchange_.ranks());
    if (receives) tensors.back().whole = unit->whole(index);
  }
  unit->awaits_gather = false;
  auto arrival = transfers_.gather(std::move(tensors));
  if (receives) unit->arrival = std::move(arrival);
}

std::shared_ptr<Unit> Gatherer::hold(int64_t id) const {
  const auto found = units_.find(id);
  auto unit = found != units_.end() ? found->second.lock() : nullptr;
  return unit && !unit->find_gradient ? unit : nullptr;
}

void Gatherer::keep_units() {
  if (!kept_.empty()) return;
  for (const auto& [id, unit] : units_) kept_.push_back(unit.lock());
}

// A buffer that is still being filled can be reused, since gathers run in order.
void Gatherer::evict_if(const std::function<bool(const Unit&)>& condition) {
  std::erase_if(resident_, [&](const std::shared_ptr<Unit>& unit) {
    if (unit->pins > 0 || !condition(*unit)) return false;
    if (auto buffer = unit->release(); buffer.defined()) free_buffers_.push_back(std::move(buffer));
    return true;
  });
}

void Gatherer::evict(const Unit& unit) {
  evict_if([&](const Unit& other) { return &other == &unit; });
}

void Gatherer::evict_all() {
  evict_if([](const Unit&) { return true; });
}

void Gatherer::set_in_backward(bool in_backward) {
  in_backward_ = in_backward;
  trail_ = {in_backward, none, none};
  after_gradient_.reset();
}

}  // namespace accel::detail
