#include "parallel/data/shared_update.hpp"

#include <algorithm>

#include "base/report.hpp"
#include "parallel/data/plans.hpp"
#include "torch_internals/cpu_loops.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// The kernels round differently in their vector loops and their tails. With cuts at multiples of
// this many elements, each element takes the path that it would in one process.
constexpr int64_t granule = 64;
// Small enough for a mailbox to stay in the cache, and large enough to hide a barrier.
constexpr int64_t most_per_turn = int64_t{1} << 17;
constexpr int64_t mailbox_bytes = most_per_turn * int64_t{sizeof(double)};

int64_t padded_bytes(const at::Tensor& weight) {
  return round_up(weight.numel(), granule) * weight.element_size();
}

// Calls `copy(weights, mail, bytes)` for each piece of a chunk.
template <typename Copy>
void exchange(std::span<const WeightUpdate> updates, std::span<const Piece> chunk, std::byte* mail,
              Copy copy) {
  for (const Piece& piece : chunk) {
    const at::Tensor& weight = updates[piece.tensor].weight;
    const int64_t bytes = piece.elements.size() * weight.element_size();
    auto* values = static_cast<std::byte*>(weight.data_ptr());
    copy(values + (piece.elements.begin * weight.element_size()), mail, bytes);
    mail += bytes;
  }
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
  const auto chunks = plan_update_chunks(sizes, host.size(), most_per_turn, granule);
  move_state_home(host, updates, chunks);
  for (size_t first = 0; first < chunks.size(); first += host.size(), ++turns_) {
    // Mailboxes alternate. One is written again two barriers later, when all have read it.
    const auto mailbox = [&](int rank) {
      return mailboxes_->data() + (((rank * int64_t{2}) + (turns_ % 2)) * mailbox_bytes);
    };
    const auto& own = chunks[first + host.rank()];
    apply_updates(optimizer, updates, own);
    exchange(updates, own, mailbox(host.rank()),
             [](auto* weights, auto* mail, int64_t bytes) { copy_bytes(mail, weights, bytes); });
    host.barrier();
    for (int rank = 0; rank < host.size(); ++rank) {
      if (rank != host.rank()) exchange(updates, chunks[first + rank], mailbox(rank), copy_bytes);
    }
  }
  return true;
}

bool SharedUpdate::make_homes(HostGroup& host, std::span<const WeightUpdate> updates) {
  std::vector<const WeightUpdate*> homeless;
  int64_t bytes = 0;
  for (const WeightUpdate& update : updates) {
    const auto fits = [&](const at::Tensor& state) {
      return state.dtype() == update.weight.dtype() && state.sizes() == update.weight.sizes() &&
             same_memory_order(state, update.weight);
    };
    const auto& state = homes_[identity(update.weight)].state;
    if (state.size() == update.state.size() && std::ranges::all_of(state, fits)) continue;
    homeless.push_back(&update);
    bytes += padded_bytes(update.weight) * std::ssize(update.state);
  }
  if (!mailboxes_) mailboxes_ = host.allocate(2 * mailbox_bytes * host.size());
  if (!mailboxes_) return false;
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
    Home home{.weight = update->weight, .state = {}, .versions = {}};
    for (size_t kind = 0; kind < update->state.size(); ++kind) {
      home.versions.push_back(version(home.state.emplace_back(next_tensor())));
    }
    homes_[identity(update->weight)] = std::move(home);
  }
  return true;
}

// State is new on the first step, and whenever the program has loaded or replaced it.
void SharedUpdate::move_state_home(HostGroup& host, std::span<const WeightUpdate> updates,
                                   const std::vector<std::vector<Piece>>& chunks) {
  for (size_t own = host.rank(); own < chunks.size(); own += host.size()) {
    for (const Piece& piece : chunks[own]) {
      const WeightUpdate& update = updates[piece.tensor];
      const Home& home = homes_.at(identity(update.weight));
      for (size_t kind = 0; kind < update.state.size(); ++kind) {
        const at::Tensor& state = *update.state[kind];
        if (!state.defined()) {
          flat_memory(home.state[kind], piece.elements).zero_();
        } else if (!state.is_same(home.state[kind])) {
          copy_elements(home.state[kind], state, piece.elements);
        }
      }
    }
  }
  for (const WeightUpdate& update : updates) {
    const Home& home = homes_.at(identity(update.weight));
    for (size_t kind = 0; kind < update.state.size(); ++kind) {
      if (version(home.state[kind]) != home.versions[kind]) {
        fail(
            "the optimizer's state for a {} weight was changed in place. Ranks of one host share "
            "that memory, so the change was applied once per rank. Assign a new tensor instead, "
            "and "
            "call step() only on the prepared optimizer.",
            describe(update.weight));
      }
      *update.state[kind] = home.state[kind];
    }
  }
}

void SharedUpdate::stop_sharing() {
  for (const auto& segment : segments_) segment->make_private();
  segments_.clear();
  homes_.clear();
}

}  // namespace accel::detail
