#pragma once

#include <torch/optim/optimizer.h>

#include <map>
#include <span>

#include "data/batch_in_hand.hpp"
#include "parallel/parallelism.hpp"
#include "training/window.hpp"

namespace accel::detail {

/// Groups the program's calls into micro-batches and windows, and holds each window's gradients.
/// Sharding's placeholders must be hidden around its calls.
///
/// `accumulate()` says where a micro-batch begins. Without it, one ends when the optimizers have
/// stepped. A loop in which that is ambiguous is refused.
class Accumulation {
 public:
  Accumulation(Parallelism& parallel, int64_t length, bool sums)
      : store_(parallel.weights),
        reducer_(parallel.data.reducer()),
        length_(length),
        window_(length, sums) {}

  [[nodiscard]] const Window& window() const { return window_; }
  [[nodiscard]] bool has_used_scopes() const { return has_used_scopes_; }

  void add_optimizer(const torch::optim::Optimizer& optimizer);
  void remove_optimizer(const torch::optim::Optimizer& optimizer) { optimizers_.erase(&optimizer); }

  enum class Start : std::uint8_t {
    None,    ///< The micro-batch under way goes on.
    Scope,   ///< `accumulate()` begins one.
    Found,   ///< A backward outside `accumulate()` begins one.
    Closing  ///< Such a backward begins one that closes the window.
  };
  /// Whether a backward outside `accumulate()` begins a micro-batch. The loss is undefined in a
  /// pipeline.
  [[nodiscard]] Start find_start(const at::Tensor& loss, const BatchInHand& batch);
  void begin_micro_batch(Start start, const BatchInHand& batch, bool ends_window);
  /// The program has read `sync_gradients()`, so it may call `step` only where that is true.
  void note_question();

  /// Gets the gradients ready for a backward, and returns what to multiply its loss by. Gradients
  /// are at present multiplied by `loss_scale`.
  double before_backward(LossWeight loss_weight, const Window::Ranks& ranks, double loss_scale);
  void after_backward();
  /// Closes a window whose closing micro-batch made no backward call.
  void close(const Window::Ranks& ranks, double loss_scale);

  /// Call it at each `optimizer.step()`, whether or not the window closes.
  void note_step(const torch::optim::Optimizer& optimizer, std::span<const at::Tensor> tensors);

  /// Drops all gradients. The window goes on, with only its later micro-batches.
  void drop_window();
  /// After all gradients have been dropped. The next micro-batch is a window's first.
  void start_afresh();

  /// Whether this rank has a gradient that is not all zeros. Once there are prepared optimizers,
  /// only their weights count, since their `zero_grad` reaches no others.
  [[nodiscard]] bool has_gradients() { return holds_gradients(/*with_new_groups=*/true); }

 private:
  struct MicroBatch {
    Start start = Start::None;
    BatchInHand batch{};
    int64_t backward_calls = 0;
    bool is_stepped = false;
    bool is_dropped = false;  ///< The program has cleared all that its last backward made.
    bool has_question = false;
  };
  struct Steps {
    int64_t micro_batch = -1;  ///< The one in which it last stepped.
    int64_t backward_calls = 0;
    int64_t windows_without_update = 0;
    int64_t window = -1;
    size_t groups = 0;  ///< Its parameter groups at the last backward.
  };

  [[nodiscard]] Start find_start_without_step(const BatchInHand& batch);
  [[nodiscard]] bool holds_gradients(bool with_new_groups);
  void follow_clearing();
  void apply(const Window::Factors& factors, bool was_open, double loss_scale);
  [[nodiscard]] bool awaits_another_optimizer(const at::Tensor& loss) const;
  void require_plain_steps(Steps& steps, const WeightList& weights);

  WeightStore& store_;
  GradientReducer& reducer_;
  int64_t length_;
  Window window_;
  MicroBatch current_;
  int64_t micro_batches_ = 0;
  int64_t windows_ = 0;
  int64_t earlier_backward_calls_ = 0;  // Of the micro-batch before.
  double closing_scale_ = 1;
  bool has_used_scopes_ = false;
  bool has_asked_ = false;
  bool has_stepped_inside_ = false;
  int64_t windows_dropped_ = 0;
  int64_t last_dropped_window_ = -1;
  std::map<const torch::optim::Optimizer*, Steps> optimizers_;
};

}  // namespace accel::detail
