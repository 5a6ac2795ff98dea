#include "parallel/shared_update.hpp"

#include <algorithm>

#include "base/report.hpp"
#include "parallel/plans.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// The kernels round differently in their vector loops and their tails. With cuts at multiples of
// this many elements, each element takes the path that it would in one process.
constexpr int64_t granule = 64;

int64_t padded_bytes(const at::Tensor& weight) {
  return round_up(weight.numel(), granule) * weight.element_size();
}

void copy_part(const at::Tensor& target, const at::Tensor& source, Range part) {
  if (part.size() > 0) flat_memory(target, part).copy_(flat_memory(source, part));
}

}  // namespace

bool SharedUpdate::apply(HostGroup& host, torch::optim::Optimizer& optimizer,
                         std::span<const WeightUpdate> updates) {
  // Without state, an update costs no more than copying its result.
  const auto has_state = [](const WeightUpdate& update) { return !update.state.empty(); };
  if (host.size() == 1 || out_of_memory_ || std::ranges::none_of(updates, has_state)) return false;
  if (!make_homes(host, updates)) {
    out_of_memory_ = true;
    stop_sharing();
    return false;
  }

  std::vector<int64_t> sizes;
  for (const WeightUpdate& update : updates) sizes.push_back(update.weight.numel());
  const auto own = divide_elements(sizes, host.size(), host.rank(), granule);
  std::vector<Home*> homes;
  for (size_t index = 0; index < updates.size(); ++index) {
    homes.push_back(&homes_.at(identity(updates[index].weight)));
    move_state_home(updates[index], *homes.back(), own[index]);
  }
  // One weight at a time, so that it is still in the cache when it is published.
  for (size_t index = 0; index < updates.size(); ++index) {
    apply_updates(optimizer, updates.subspan(index, 1), std::span(own).subspan(index, 1));
    copy_part(homes[index]->published, updates[index].weight, own[index]);
  }
  host.barrier();
  for (size_t index = 0; index < updates.size(); ++index) {
    const auto& weight = updates[index].weight;
    copy_part(weight, homes[index]->published, {.begin = 0, .end = own[index].begin});
    copy_part(weight, homes[index]->published, {.begin = own[index].end, .end = sizes[index]});
  }
  return true;
}

bool SharedUpdate::make_homes(HostGroup& host, std::span<const WeightUpdate> updates) {
  std::vector<const WeightUpdate*> homeless;
  int64_t bytes = 0;
  for (const WeightUpdate& update : updates) {
    const auto found = homes_.find(identity(update.weight));
    if (found != homes_.end() && found->second.state.size() == update.state.size() &&
        found->second.published.dtype() == update.weight.dtype() &&
        found->second.published.sizes() == update.weight.sizes() &&
        same_memory_order(found->second.published, update.weight)) {
      continue;
    }
    homeless.push_back(&update);
    bytes += padded_bytes(update.weight) * (std::ssize(update.state) + 1);
  }
  if (homeless.empty()) return true;
  const auto segment = host.allocate(bytes);
  if (!segment) return false;
  segments_.push_back(segment);

  const auto memory = segment->bytes();
  int64_t offset = 0;
  for (const WeightUpdate* update : homeless) {
    const auto next_tensor = [&] {
      const int64_t size = padded_bytes(update->weight);
      offset += size;
      return place_in(memory.narrow(0, offset - size, size), update->weight);
    };
    Home home{.weight = update->weight, .published = next_tensor(), .state = {}, .versions = {}};
    for (size_t kind = 0; kind < update->state.size(); ++kind) {
      home.versions.push_back(version(home.state.emplace_back(next_tensor())));
    }
    homes_[identity(update->weight)] = std::move(home);
  }
  return true;
}

// State is new on the first step, and whenever the program has loaded or replaced it.
void SharedUpdate::move_state_home(const WeightUpdate& update, Home& home, Range own) {
  for (size_t kind = 0; kind < update.state.size(); ++kind) {
    at::Tensor& state = *update.state[kind];
    const at::Tensor& shared = home.state[kind];
    if (version(shared) != home.versions[kind]) {
      fail(
          "the optimizer's state for a {} weight was changed in place. Ranks of one host share "
          "that memory, so the change was applied once per rank. Assign a new tensor instead, and "
          "call step() only on the prepared optimizer.",
          describe(update.weight));
    }
    if (state.is_same(shared)) continue;
    if (state.defined()) {
      copy_part(shared, state, own);
    } else {
      flat_memory(shared, own).zero_();
    }
    state = shared;
  }
}

void SharedUpdate::stop_sharing() {
  for (const auto& segment : segments_) segment->make_private();
  segments_.clear();
  homes_.clear();
}

}  // namespace accel::detail
