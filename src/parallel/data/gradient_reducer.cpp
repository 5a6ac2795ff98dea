#include "parallel/data/gradient_reducer.hpp"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/phases.hpp"
#include "base/report.hpp"
#include "parallel/data/plans.hpp"
#include "parallel/data/sparse_gradients.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

constexpr int64_t alignment_bytes = 64;

template <typename Function>
void for_each_parameter(const Replicas& replicas, Function function) {
  for (const auto& replica : replicas) {
    for (const auto& parameter : replica->parameters) function(*parameter);
  }
}

}  // namespace

// What holds for a parameter on any rank.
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
  replicas_.clear();
}

void GradientReducer::begin(Replicas replicas, double loss_scale) {
  settle();
  loss_scale_ = loss_scale;
  replicas_ = std::move(replicas);
  for_each_parameter(replicas_, [](Parameter& parameter) { parameter.sent = false; });
  if (!settings_.overlap) return;

  // Ranks must start the same buckets before they can know what the others used, so they go by what
  // they agreed on in the last two reductions. A wrong guess costs time, not correctness.
  ranks_->require_same("backward()");
  reducing_ = true;
  for (size_t index = replicas_.size(); index-- > 0;) {
    for (const auto& bucket : replicas_[index]->buckets) {
      if (!bucket->regular) continue;
      bucket->waiting_for = std::ranges::count(bucket->members, true, &Parameter::expected);
      queued_.push_back(bucket.get());
    }
  }
}

void GradientReducer::on_gradient(Parameter& parameter) {
  const std::scoped_lock lock(mutex_);
  if (parameter.weight.grad().defined()) parameter.touched = true;
  if (is_idle_ || parameter.bucket == nullptr || parameter.bucket->in_flight) return;
  // Copying at once reads the gradient from the cache, and lets the next one reuse its memory.
  parameter.move_gradient_to_slot();
  if (!reducing_) return;
  if (std::exchange(parameter.expected, false)) --parameter.bucket->waiting_for;
  while (!queued_.empty() && queued_.front()->waiting_for <= 0) {
    start(*queued_.front());
    queued_.pop_front();
    ++overlapped_buckets_;
  }
}

void GradientReducer::start(Bucket& bucket) {
  for (Parameter* member : bucket.members) {
    // A sparse gradient waits until it is known whether another rank's is dense.
    at::Tensor& gradient = member->weight.mutable_grad();
    at::Tensor waiting = member->has_sparse_gradient() ? std::exchange(gradient, {}) : at::Tensor();
    member->fill_slot();
    member->touched = member->touched && waiting.defined();
    // Should backward come by again, it must not write into memory that is being reduced.
    gradient = std::move(waiting);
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

void GradientReducer::finish() {
  start_queued();
  std::vector<Bucket*> started(flights_.size());
  std::ranges::transform(flights_, started.begin(), &Flight::bucket);
  land();

  std::vector<Usage> usage;
  for_each_parameter(replicas_, [&](const Parameter& parameter) {
    const bool is_sparse = parameter.has_sparse_gradient();
    const bool is_strided = parameter.weight.grad().defined() && !is_sparse;
    usage.push_back({.trainable = static_cast<uint8_t>(parameter.weight.requires_grad()),
                     .has_dense = static_cast<uint8_t>(parameter.sent || is_strided),
                     .has_sparse = static_cast<uint8_t>(is_sparse),
                     .unreduced = static_cast<uint8_t>(parameter.has_local_gradient())});
  });
  ranks_->require_same(fmt::format("backward(), over {} prepared parameters", usage.size()),
                       "Prepare the same objects, and keep their handles, on all ranks.");
  ranks_->all_reduce(
      at::from_blob(usage.data(), {std::ssize(usage) * int64_t{sizeof(Usage)}}, at::kByte),
      ReduceOp::Max);

  const auto sparse = reduce_sparse(usage);
  for (const Bucket* bucket : started) {
    for (Parameter* member : bucket->members) member->take_back_slot();
  }
  std::span<const Usage> rest = usage;
  for (const auto& replica : replicas_) {
    reduce_rest(*replica, rest.first(replica->parameters.size()), started);
    rest = rest.subspan(replica->parameters.size());
  }
  for (const Parameter* parameter : sparse)
    parameter->weight.mutable_grad() = parameter->sparse_mean;
  if (!sparse.empty()) {
    for (const auto& replica : replicas_) part_from_sparse(*replica);
  }
  replicas_.clear();
}

std::vector<Parameter*> GradientReducer::reduce_sparse(std::span<Usage> usage) {
  std::vector<Parameter*> sparse;
  size_t index = 0;
  for_each_parameter(replicas_, [&](Parameter& parameter) {
    Usage& facts = usage[index++];
    if (facts.has_sparse == 0) return;
    parameter.may_be_sparse = true;
    if (facts.has_dense != 0) {  // In one process, too, their sum would be dense.
      facts.unreduced = 1;
      return;
    }
    at::Tensor gradient = std::exchange(parameter.weight.mutable_grad(), {});
    if (facts.unreduced != 0) {
      gradient = average_sparse(
          *ranks_, gradient.defined() ? gradient : sparse_zeros_like(parameter.weight));
    }
    parameter.sparse_mean = std::move(gradient);
    parameter.touched = false;
    facts = {};
    sparse.push_back(&parameter);
  });
  return sparse;
}

void GradientReducer::part_from_sparse(Replica& replica) {
  std::vector<Parameter*> others;
  std::erase_if(replica.buckets, [&](const auto& bucket) {
    const auto& members = bucket->members;
    if (members.size() == 1 || std::ranges::none_of(members, &Parameter::may_be_sparse))
      return false;
    for (Parameter* member : members) {
      member->bucket = nullptr;
      member->memory = member->slot = at::Tensor();
      if (!member->has_sparse_gradient()) others.push_back(member);
    }
    return true;
  });
  add_buckets(replica, others);
  for (Parameter* parameter : others) parameter->move_gradient_to_slot();
}

void GradientReducer::reduce_now(const Bucket& bucket) {
  for (Parameter* member : bucket.members) member->fill_slot();
  const auto average = averaging(bucket);
  // A hook's state must stay on one stream.
  const bool on_side = background_ && !settings_.device.is_cpu();
  on_side ? background_->start(average).get() : average(*traffic_);
}

void GradientReducer::reduce_rest(Replica& replica, std::span<const Usage> usage,
                                  const std::vector<Bucket*>& started) {
  std::unordered_map<const Parameter*, Usage> usage_of;
  std::vector<Parameter*> unplaced;
  bool needs_buckets = false;
  for (size_t index = 0; index < usage.size(); ++index) {
    Parameter& parameter = *replica.parameters[index];
    usage_of[&parameter] = usage[index];
    if (parameter.bucket != nullptr) continue;
    const bool unreduced = usage[index].unreduced != 0;
    if (unreduced || (usage[index].trainable != 0 && !parameter.may_be_sparse))
      unplaced.push_back(&parameter);
    needs_buckets = needs_buckets || unreduced;
  }
  // A model that is only evaluated never gets buckets, and a weight thawed later gets new ones.
  if (needs_buckets) add_buckets(replica, unplaced);

  for (const auto& bucket : replica.buckets) {
    const auto any_member = [&](uint8_t Usage::* fact) {
      return std::ranges::any_of(bucket->members,
                                 [&](Parameter* member) { return usage_of[member].*fact != 0; });
    };
    const bool unreduced = any_member(&Usage::unreduced);
    if (unreduced) reduce_now(*bucket);
    const bool took_part = unreduced || std::ranges::count(started, bucket.get()) > 0;
    const bool needed = took_part && any_member(&Usage::has_dense);
    bucket->regular = needed && bucket->reduced_last_time;
    bucket->reduced_last_time = needed;
    for (Parameter* member : bucket->members) {
      member->touched = false;
      if (!took_part) continue;
      member->expected = usage_of[member].has_dense != 0;
      member->weight.mutable_grad() = member->expected ? member->slot : at::Tensor();
    }
  }
}

void GradientReducer::add_buckets(Replica& replica, const std::vector<Parameter*>& parameters) {
  // By dtype, and by a number that only a weight which may be sparse has.
  std::map<std::pair<at::ScalarType, int64_t>, std::vector<Parameter*>> kinds;
  int64_t loners = 0;
  for (auto* const parameter : parameters) {
    const int64_t loner = parameter->may_be_sparse ? ++loners : 0;
    kinds[{parameter->gradient_dtype(), loner}].push_back(parameter);
  }
  for (const auto& [kind, members] : kinds) {
    const at::ScalarType dtype = kind.first;
    // Transports know only real numbers.
    const int64_t width = at::isComplexType(dtype) ? 2 : 1;
    const auto real_dtype = c10::toRealValueType(dtype);
    const auto item_bytes = static_cast<int64_t>(c10::elementSize(real_dtype));
    std::vector<int64_t> sizes;
    for (const Parameter* member : members) sizes.push_back(member->weight.numel() * width);
    const BucketPlan plan =
        plan_buckets(sizes, settings_.bucket_bytes / item_bytes, alignment_bytes / item_bytes);
    const auto memory =
        settings_.device.is_cpu()
            ? traffic_->allocate(plan.total, real_dtype)
            : at::zeros({plan.total}, at::dtype(real_dtype).device(settings_.device));

    for (const auto& planned : plan.buckets) {
      Bucket& bucket = *replica.buckets.emplace_back(std::make_unique<Bucket>());
      bucket.index = buckets_made_++;
      bucket.memory = memory.narrow(0, planned.elements.begin, planned.elements.size());
      for (const size_t index : planned.members) {
        Parameter& member = *bucket.members.emplace_back(members[index]);
        member.bucket = &bucket;
        member.memory = memory.narrow(0, plan.offsets[index], sizes[index]);
        member.slot = place_in(member.memory, member.weight, dtype);
      }
    }
  }
}

}  // namespace accel::detail
