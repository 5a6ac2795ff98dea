#include "parallel/data/gradient_reducer.hpp"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>
#include <unordered_map>

#include "base/phases.hpp"
#include "base/report.hpp"
#include "parallel/data/plans.hpp"
#include "parallel/data/sparse_gradients.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

constexpr int64_t alignment_bytes = 64;

}  // namespace

int64_t overlapped_bucket_bytes(int64_t model_bytes, int64_t cap) {
  constexpr int64_t buckets = 16;
  constexpr int64_t least_worth_a_message = int64_t{1} << 20;
  return std::min(cap, std::max(model_bytes / buckets, least_worth_a_message));
}

// Each fact is 1 if it holds for a weight on any rank.
struct GradientReducer::Usage {
  uint8_t trainable = 0;
  uint8_t has_dense = 0;
  uint8_t has_sparse = 0;
  uint8_t unreduced = 0;
};

GradientReducer::GradientReducer(std::shared_ptr<Communicator> ranks, Settings settings)
    : ranks_(std::move(ranks)), traffic_(ranks_), settings_(settings) {
  if (!settings_.overlap) return;
  traffic_ = ranks_->split(0);
  background_ = std::make_unique<BackgroundQueue>(traffic_, settings_.device);
}

void GradientReducer::set_hook(CommHook hook) {
  hook_ = hook ? std::make_shared<CommHook>(std::move(hook)) : nullptr;
}

std::function<void(Communicator&)> GradientReducer::averaging(const Bucket& bucket) const {
  return [&bucket, hook = hook_, loss_scale = loss_scale_](Communicator& ranks) {
    if (!hook) return ranks.all_reduce(bucket.memory, ReduceOp::Mean);
    const at::NoGradGuard no_gradients;
    (*hook)(GradBucket(bucket, ranks, loss_scale));
  };
}

void GradientReducer::settle() {
  land();
  slots_.clear();
  weights_.clear();
}

std::vector<Bucket*> GradientReducer::buckets_of(const Slots& slots) {
  std::vector<Bucket*> buckets;
  for (const BucketSlot* slot : slots) {
    if (slot->bucket_ && slot->bucket_->members.front() == slot)
      buckets.push_back(slot->bucket_.get());
  }
  std::ranges::sort(buckets, {}, &Bucket::index);
  return buckets;
}

void GradientReducer::begin(const WeightList& weights, double loss_scale) {
  settle();
  loss_scale_ = loss_scale;
  for (Weight* weight : weights) {
    weights_.push_back(weight->shared_from_this());
    BucketSlot& slot = *slots_[weight->origin().call].emplace_back(&BucketSlot::of(*weight));
    slot.is_sent_ = false;
    slot.writers_ = 0;
  }
  if (!settings_.overlap) return;

  // Ranks must start the same buckets before they can know what the others used, so they go by what
  // they agreed on in the last two reductions. A wrong guess costs time, not correctness.
  reducing_ = true;
  for (const auto& [call, slots] : std::views::reverse(slots_)) {
    for (Bucket* bucket : buckets_of(slots)) {
      if (!bucket->regular) continue;
      bucket->waiting_for = std::ranges::count(bucket->members, true, &BucketSlot::is_expected_);
      queued_.push_back(bucket);
    }
  }
}

void GradientReducer::on_gradient(Weight& weight) {
  const std::scoped_lock lock(mutex_);
  BucketSlot& slot = BucketSlot::of(weight);
  if (slot.gradient().defined()) weight.set_has_new_gradient(true);
  if (is_idle_ || !slot.is_idle()) return;
  // Copying at once reads the gradient from the cache, and lets the next one reuse its memory.
  slot.take_gradient();
  if (!reducing_) return;
  if (std::exchange(slot.is_expected_, false)) --slot.bucket_->waiting_for;
  start_ready();
}

at::Tensor GradientReducer::lend_place(Weight& weight) {
  const std::scoped_lock lock(mutex_);
  return is_idle_ ? at::Tensor() : BucketSlot::of(weight).lend();
}

at::Tensor GradientReducer::before_write(Weight& weight) {
  BucketSlot& slot = BucketSlot::of(weight);
  ++slot.writers_;
  return slot.is_idle() ? slot.view() : at::Tensor();
}

void GradientReducer::after_write(Weight& weight) {
  if (--BucketSlot::of(weight).writers_ == 0 && reducing_) on_gradient(weight);
}

void GradientReducer::start_ready() {
  const auto is_ready = [](const Bucket& bucket) {
    return bucket.waiting_for <= 0 &&
           std::ranges::all_of(bucket.members, [](auto* slot) { return slot->writers_ == 0; });
  };
  while (!queued_.empty() && is_ready(*queued_.front())) {
    start(*queued_.front());
    queued_.pop_front();
    ++overlapped_buckets_;
  }
}

void GradientReducer::start(Bucket& bucket) {
  for (BucketSlot* member : bucket.members) {
    // A sparse gradient waits until it is known whether another rank's is dense.
    at::Tensor waiting = member->is_sparse() ? std::exchange(member->gradient(), {}) : at::Tensor();
    member->fill();
    if (!waiting.defined()) member->weight_.set_has_new_gradient(false);
    // Should backward come by again, it must not write into memory that is being reduced.
    member->gradient() = std::move(waiting);
  }
  bucket.in_flight = true;
  flights_.push_back({&bucket, background_->start(averaging(bucket))});
}

void GradientReducer::land() {
  const InPhase waiting(Phase::Communication);
  auto flights = std::exchange(flights_, {});
  // A hook may have thrown for one bucket while the thread is still at another.
  for (auto& flight : flights) {
    flight.done.wait();
    flight.bucket->in_flight = false;
  }
  for (auto& flight : flights) flight.done.get();
}

void GradientReducer::start_queued() {
  reducing_ = false;
  for (Bucket* bucket : std::exchange(queued_, {})) start(*bucket);
}

bool GradientReducer::finish(int64_t fingerprint) {
  start_queued();
  std::vector<Bucket*> started(flights_.size());
  std::ranges::transform(flights_, started.begin(), &Flight::bucket);

  std::vector<Usage> usage;
  for (const auto& [call, slots] : slots_) {
    for (const BucketSlot* slot : slots) {
      const bool is_strided = slot->gradient().defined() && !slot->is_sparse();
      usage.push_back({.trainable = static_cast<uint8_t>(slot->weight_.local().requires_grad()),
                       .has_dense = static_cast<uint8_t>(slot->is_sent_ || is_strided),
                       .has_sparse = static_cast<uint8_t>(slot->is_sparse()),
                       .unreduced = static_cast<uint8_t>(slot->has_local_gradient())});
    }
  }
  // This comes before the wait for the buckets, since a rank may still need this one's shards.
  const auto facts =
      at::from_blob(usage.data(), {std::ssize(usage) * int64_t{sizeof(Usage)}}, at::kByte);
  const Vote all = ranks_->require_same(
      fmt::format("backward(), over {} prepared parameters", usage.size()),
      "Prepare the same objects, and keep their handles, on all ranks.",
      {.fingerprint = static_cast<int64_t>(mix_seed(digest(facts), fingerprint))});
  const bool is_same = all.fingerprint != Vote::differs;
  if (!is_same && !usage.empty()) ranks_->all_reduce(facts, ReduceOp::Max);
  land();

  const auto sparse = reduce_sparse(usage);
  for (const Bucket* bucket : started) {
    for (BucketSlot* member : bucket->members) member->add_late_gradient();
  }
  std::span<const Usage> rest = usage;
  for (const auto& [call, slots] : slots_) {
    reduce_rest(slots, rest.first(slots.size()), started);
    rest = rest.subspan(slots.size());
  }
  for (const auto& [slot, mean] : sparse) slot->set_sparse_mean(mean);
  if (!sparse.empty()) {
    for (const auto& [call, slots] : slots_) part_from_sparse(slots);
  }
  settle();
  return is_same;
}

std::vector<std::pair<BucketSlot*, at::Tensor>> GradientReducer::reduce_sparse(
    std::span<Usage> usage) {
  std::vector<std::pair<BucketSlot*, at::Tensor>> means;
  size_t index = 0;
  for (const auto& [call, slots] : slots_) {
    for (BucketSlot* slot : slots) {
      Usage& facts = usage[index++];
      if (facts.has_sparse == 0) continue;
      slot->weight_.mark_as_sparse_table();
      if (facts.has_dense != 0) {  // In one process, too, their sum would be dense.
        facts.unreduced = 1;
        continue;
      }
      at::Tensor gradient = std::exchange(slot->gradient(), {});
      if (facts.unreduced != 0) {
        gradient = average_sparse(
            *ranks_, gradient.defined() ? gradient : sparse_zeros_like(slot->weight_.local()));
      }
      slot->weight_.set_has_new_gradient(false);
      facts = {};
      means.emplace_back(slot, std::move(gradient));
    }
  }
  return means;
}

void GradientReducer::part_from_sparse(const Slots& slots) {
  const auto is_table = [](const BucketSlot* slot) { return slot->weight_.is_sparse_table(); };
  Slots others;
  for (const Bucket* bucket : buckets_of(slots)) {
    const Slots members = bucket->members;
    if (members.size() == 1 || std::ranges::none_of(members, is_table)) continue;
    members.front()->dissolve_bucket();
    std::ranges::remove_copy_if(members, std::back_inserter(others), &BucketSlot::is_sparse);
  }
  add_buckets(others);
  for (BucketSlot* slot : others) slot->take_gradient();
}

void GradientReducer::reduce_now(const Bucket& bucket) {
  for (BucketSlot* member : bucket.members) member->fill();
  const auto average = averaging(bucket);
  // A hook's state must stay on one stream.
  const bool on_side = background_ && !settings_.device.is_cpu();
  on_side ? background_->start(average).get() : average(*traffic_);
}

void GradientReducer::reduce_rest(const Slots& slots, std::span<const Usage> usage,
                                  const std::vector<Bucket*>& started) {
  std::unordered_map<const BucketSlot*, Usage> usage_of;
  Slots unplaced;
  bool needs_buckets = false;
  for (size_t index = 0; index < usage.size(); ++index) {
    auto* const slot = slots[index];
    usage_of[slot] = usage[index];
    if (slot->bucket_) continue;
    const bool unreduced = usage[index].unreduced != 0;
    if (unreduced || (usage[index].trainable != 0 && !slot->weight_.is_sparse_table()))
      unplaced.push_back(slot);
    needs_buckets = needs_buckets || unreduced;
  }
  // A model that is only evaluated never gets buckets, and a weight thawed later gets new ones.
  if (needs_buckets) add_buckets(unplaced);

  for (Bucket* bucket : buckets_of(slots)) {
    const auto any_member = [&](uint8_t Usage::* fact) {
      return std::ranges::any_of(bucket->members,
                                 [&](BucketSlot* member) { return usage_of[member].*fact != 0; });
    };
    const bool unreduced = any_member(&Usage::unreduced);
    if (unreduced) reduce_now(*bucket);
    const bool took_part = unreduced || std::ranges::count(started, bucket) > 0;
    const bool needed = took_part && any_member(&Usage::has_dense);
    bucket->regular = needed && bucket->reduced_last_time;
    bucket->reduced_last_time = needed;
    for (BucketSlot* member : bucket->members) {
      member->weight_.set_has_new_gradient(false);
      if (!took_part) continue;
      member->is_expected_ = usage_of[member].has_dense != 0;
      member->gradient() = member->is_expected_ ? member->view_ : at::Tensor();
    }
  }
}

// A rank that failed alone would skip the reduction that the others have agreed on.
at::Tensor GradientReducer::allocate(int64_t count, at::ScalarType dtype) {
  if (settings_.device.is_cpu()) return traffic_->allocate(count, dtype);
  at::Tensor memory;
  std::exception_ptr error;
  try {
    memory = at::zeros({count}, at::dtype(dtype).device(settings_.device));
  } catch (const c10::OutOfMemoryError&) {
    error = std::current_exception();
  }
  const bool any_failed = ranks_->tally({.flags = error ? 1U : 0U}).flags != 0;
  if (error) std::rethrow_exception(error);
  TORCH_CHECK_WITH(OutOfMemoryError, !any_failed,
                   labelled("another rank's GPU has no memory left for the buckets of gradients"));
  return memory;
}

void GradientReducer::add_buckets(const Slots& slots) {
  // By dtype. A sparse table shares its bucket with no other weight, so it has a number of its own.
  std::map<std::pair<at::ScalarType, int64_t>, Slots> kinds;
  int64_t tables = 0;
  for (auto* const slot : slots) {
    const Weight& weight = slot->weight_;
    kinds[{weight.local().scalar_type(), weight.is_sparse_table() ? ++tables : 0}].push_back(slot);
  }
  for (const auto& [kind, members] : kinds) {
    const at::ScalarType dtype = kind.first;
    // Transports know only real numbers.
    const int64_t width = at::isComplexType(dtype) ? 2 : 1;
    const auto real_dtype = c10::toRealValueType(dtype);
    const auto item_bytes = static_cast<int64_t>(c10::elementSize(real_dtype));
    std::vector<int64_t> sizes;
    for (const BucketSlot* member : members)
      sizes.push_back(member->weight_.local().numel() * width);
    // A hook's state, which checkpoints hold, belongs to its bucket.
    const int64_t bytes = std::accumulate(sizes.begin(), sizes.end(), int64_t{0}) * item_bytes;
    const int64_t capacity = settings_.overlap && settings_.device.is_cpu() && !hook_
                                 ? overlapped_bucket_bytes(bytes, settings_.bucket_bytes)
                                 : settings_.bucket_bytes;
    const BucketPlan plan =
        plan_buckets(sizes, capacity / item_bytes, alignment_bytes / item_bytes);
    const auto memory = allocate(plan.total, real_dtype);

    for (const auto& planned : plan.buckets) {
      const auto bucket = std::make_shared<Bucket>();
      bucket->index = buckets_made_++;
      bucket->memory = memory.narrow(0, planned.elements.begin, planned.elements.size());
      for (const size_t index : planned.members) {
        BucketSlot& member = *bucket->members.emplace_back(members[index]);
        member.bucket_ = bucket;
        member.memory_ = memory.narrow(0, plan.offsets[index], sizes[index]);
        member.view_ = place_in(member.memory_, member.weight_.local(), dtype);
      }
    }
  }
}

}  // namespace accel::detail
