#include "rewrite/recomputation.hpp"

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "base/report.hpp"
#include "rewrite/footprint.hpp"
#include "rewrite/rewrite.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/autograd.hpp"

namespace accel::detail {
namespace {

// Whether the outermost region that this thread is in is recomputed.
thread_local std::optional<bool> enclosing;
thread_local int64_t next_segment = 0;

[[nodiscard]] auto enter_region(bool recomputes) {
  return c10::make_scope_exit(
      [outer = std::exchange(enclosing, recomputes)] { enclosing = outer; });
}

class Region;

// The regions that may yet be recomputed.
std::mutex live_regions_mutex;
std::vector<std::weak_ptr<Region>> live_regions;

// One saved tensor. It belongs to the graph's node, so its memory goes when that has run.
struct Slot {
  explicit Slot(const at::Tensor& tensor)
      : value(tensor), watch(tensor), dtype(tensor.scalar_type()), sizes(tensor.sizes()) {}

  at::Tensor value;
  WriteWatch watch;
  at::ScalarType dtype;
  at::DimVector sizes;
};

class Region : public std::enable_shared_from_this<Region> {
 public:
  Region(c10::Device device, Replay replay)
      : device_(device),
        replay_(std::move(replay)),
        autocast_(AutocastState::current(device.type())),
        rewrites_(RewriteScope::active()) {}

  void record(const std::vector<at::Tensor>& inputs, const std::function<void()>& run) {
    std::vector<Input> described = describe_inputs(inputs);
    {
      const SavedTensorScope saving([this](const at::Tensor& tensor) { return pack(tensor); });
      FootprintRecorder recorder(device_);
      run();
      footprint_ = recorder.finish();
    }
    keep_inputs(inputs, std::move(described));
    // Until here the region could use its own graph, as `autograd::grad` does.
    for (const auto& known : slots_) {
      if (const auto slot = known.lock()) slot->value.reset();
    }
  }

  [[nodiscard]] bool will_read(const at::Tensor& tensor) const {
    return !was_recomputed_ && std::ranges::count(footprint_.reads, storage_identity(tensor),
                                                  &Footprint::Read::storage) > 0;
  }

 private:
  struct Input {
    size_t first_listing = 0;
    bool requires_grad = false;
    bool is_written = false;
    SavedTensorScope::Unpack value{};
  };

  static std::vector<Input> describe_inputs(const std::vector<at::Tensor>& inputs) {
    std::vector<Input> described;
    for (const at::Tensor& input : inputs) {
      const auto first = std::ranges::find(inputs, identity(input), identity);
      described.push_back({.first_listing = static_cast<size_t>(first - inputs.begin()),
                           .requires_grad = input.requires_grad()});
    }
    return described;
  }

  // An input that the region wrote to is kept as it was before, and leaves the footprint.
  void keep_inputs(const std::vector<at::Tensor>& inputs, std::vector<Input> described) {
    const WithoutInterceptors unseen;
    std::vector<at::Tensor> values = inputs;
    const auto writes_to = [](const at::Tensor& input) {
      return [&input](const Footprint::Write& write) {
        return storage_identity(write.tensor) == storage_identity(input);
      };
    };
    for (size_t index = 0; index < inputs.size(); ++index) {
      described[index].is_written =
          std::ranges::any_of(footprint_.writes, writes_to(inputs[index]));
      if (!described[index].is_written) continue;
      footprint_.rewind_for([&] { values[index] = untracked(inputs[index]).clone(); });
    }
    for (size_t index = 0; index < inputs.size(); ++index) {
      std::erase_if(footprint_.writes, writes_to(inputs[index]));
      described[index].value = SavedTensorScope::save(values[index]);
    }
    inputs_ = std::move(described);
  }

  SavedTensorScope::Unpack pack(const at::Tensor& tensor) {
    auto slot = std::make_shared<Slot>(tensor);
    slots_.push_back(slot);
    return [region = shared_from_this(), slot] { return region->unpack(*slot); };
  }

  at::Tensor unpack(const Slot& slot) {
    const std::scoped_lock lock(mutex_);
    if (slot.watch.was_written()) {
      fail(
          "backward needs a {} tensor of shape {} from a checkpoint() region, which has since been "
          "changed in place",
          dtype_name(slot.dtype), c10::str(at::IntArrayRef(slot.sizes)));
    }
    if (!slot.value.defined()) recompute();
    return slot.value;
  }

  [[nodiscard]] std::vector<at::Tensor> rebuild_inputs() const {
    std::vector<at::Tensor> values;
    for (const Input& input : inputs_) {
      if (input.first_listing < values.size()) {
        values.push_back(values[input.first_listing]);
        continue;
      }
      const auto leaf = untracked(input.value()).requires_grad_(input.requires_grad);
      values.push_back(input.is_written ? leaf.clone() : leaf);
    }
    return values;
  }

  void recompute() {
    if (const auto changed = footprint_.find_changed()) {
      fail(
          "checkpoint() cannot recompute its region, because a {} tensor that it read has been "
          "changed in place. Call backward() before an update, and do not write to a region's "
          "inputs after it.",
          *changed);
    }
    const WithoutInterceptors unseen;
    const at::AutoGradMode with_gradients(true);
    const auto inputs = rebuild_inputs();
    std::vector<at::Tensor> saved;
    footprint_.rewind_for([&] {
      const auto inside = enter_region(/*recomputes=*/true);
      const AutocastScope autocast(autocast_);
      const RewriteScope rewrites(rewrites_);
      const SavedTensorScope saving([&](const at::Tensor& tensor) -> SavedTensorScope::Unpack {
        saved.push_back(tensor);
        return [tensor] { return tensor; };
      });
      replay_(inputs);
    });
    fill_slots(saved);
    was_recomputed_ = true;
  }

  void fill_slots(const std::vector<at::Tensor>& saved) const {
    constexpr std::string_view remedy =
        "A region must do the same each time: keep its modules' training mode, and all that it "
        "captures, as they are until backward.";
    if (saved.size() != slots_.size()) {
      fail("a checkpoint() region saved {} tensors, but {} when it was recomputed. {}",
           slots_.size(), saved.size(), remedy);
    }
    for (size_t index = 0; index < saved.size(); ++index) {
      const auto slot = slots_[index].lock();
      if (!slot) continue;
      if (saved[index].sizes() != at::IntArrayRef(slot->sizes) ||
          saved[index].scalar_type() != slot->dtype) {
        fail(
            "a checkpoint() region saved a {} tensor of shape {}, but {} when it was recomputed. "
            "{}",
            dtype_name(slot->dtype), c10::str(at::IntArrayRef(slot->sizes)), describe(saved[index]),
            remedy);
      }
      slot->value = saved[index];
    }
  }

  c10::Device device_;
  Replay replay_;
  AutocastState autocast_;
  std::shared_ptr<const Rewrites> rewrites_;
  Footprint footprint_;
  std::vector<Input> inputs_;
  std::vector<std::weak_ptr<Slot>> slots_;
  std::mutex mutex_;
  std::atomic<bool> was_recomputed_ = false;
};

}  // namespace

at::Tensor make_stand_in() {
  const WithoutInterceptors unseen;
  return at::empty({0});
}

void run_region(const RecomputePolicy& policy, const std::vector<at::Tensor>& inputs,
                const std::function<void()>& run, Replay replay) {
  const bool recomputes =
      enclosing ? *enclosing
                : policy.enabled && std::ranges::count(policy.kept_segments, next_segment++) == 0;
  const auto inside = enter_region(recomputes);
  if (!recomputes || !at::GradMode::is_enabled()) return run();
  const auto region = std::make_shared<Region>(policy.device, std::move(replay));
  region->record(inputs, run);
  const std::scoped_lock lock(live_regions_mutex);
  std::erase_if(live_regions, [](const auto& known) { return known.expired(); });
  live_regions.push_back(region);
}

bool is_needed_for_recomputation(const at::Tensor& tensor) {
  const std::scoped_lock lock(live_regions_mutex);
  return std::ranges::any_of(live_regions, [&](const auto& known) {
    const auto region = known.lock();
    return region && region->will_read(tensor);
  });
}

void restart_segments() {
  if (!enclosing) next_segment = 0;
}

}  // namespace accel::detail
