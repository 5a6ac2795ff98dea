// Changing what some operators do inside a model that knows nothing of accel.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "torch_internals/operator_hooks.hpp"

namespace accel::detail {

/// Replaces or wraps the calls of some operators.
class Rewrite {
 public:
  /// A call passes through the phases in this order. After them come the recording for
  /// recomputation, the gathering of sharded weights, autocast and autograd.
  enum class Phase : std::uint8_t {
    Adapter,       ///< Adds to a layer's result.
    Check,         ///< Refuses a call that would give a wrong result.
    Exchange,      ///< Communicates with other ranks.
    NumberFormat,  ///< Changes the operands' dtypes.
    Kernel,        ///< Computes the same result faster.
  };

  Rewrite() = default;
  Rewrite(const Rewrite&) = delete;
  Rewrite& operator=(const Rewrite&) = delete;
  virtual ~Rewrite() = default;

  [[nodiscard]] virtual Phase phase() const = 0;
  /// Names as `hook_operator` takes them.
  [[nodiscard]] virtual std::vector<std::string> operators() const = 0;
  /// Whether it looks up the tensors of a call among the weights, and so misses an alias of one.
  [[nodiscard]] virtual bool looks_up_weights() const { return false; }
  /// Must call either `next`, which passes the call on, or `call.answer`. Operators that it calls
  /// itself pass through the later rewrites only, and those inside LibTorch's kernel through none.
  virtual void apply(const HookedCall& call, c10::function_ref<void()> next) const = 0;
};

/// An ordered list of rewrites: by phase, and within a phase as given.
class Rewrites {
 public:
  explicit Rewrites(std::vector<std::shared_ptr<const Rewrite>> rewrites);

  /// Sets the list, or null, that applies outside any `RewriteScope`, and enables this thread's
  /// hooks for it.
  static void set_default(std::shared_ptr<const Rewrites> rewrites);

  /// Puts a rewrite before those of every list, for the rest of the process, and enables this
  /// thread's hooks. It sees all hooked operators.
  static void set_outermost(const Rewrite& rewrite);
  static bool has_outermost();
  /// The list under which not even that one acts.
  static const std::shared_ptr<const Rewrites>& none();

  [[nodiscard]] bool has(Rewrite::Phase phase) const;
  [[nodiscard]] bool acts_on(const c10::OperatorHandle& handle) const;
  /// Whether one of these or the outermost one does.
  [[nodiscard]] bool looks_up_weights() const;

 private:
  static void handle(const HookedCall& call);
  void apply_from(size_t first, const HookedCall& call, bool is_rewritten) const;

  std::vector<std::shared_ptr<const Rewrite>> rewrites_;
  std::vector<std::vector<c10::OperatorHandle>> operators_;
};

/// While alive, this thread's operators pass through one model's rewrites.
class RewriteScope {
 public:
  /// With null, the default list applies.
  explicit RewriteScope(std::shared_ptr<const Rewrites> rewrites);
  RewriteScope(const RewriteScope&) = delete;
  RewriteScope& operator=(const RewriteScope&) = delete;
  ~RewriteScope();

  /// What the innermost scope was given, so that recomputation can open the same again.
  static std::shared_ptr<const Rewrites> active();

 private:
  std::shared_ptr<const Rewrites> outer_;
  size_t outer_position_;
  bool was_inside_outermost_;
  int outer_backward_;
  bool had_hooks_;
};

/// False for the operators of LibTorch's own backward formulas. A forward that is recomputed during
/// backward counts as forward.
bool is_in_forward();

}  // namespace accel::detail
