// The modes that are active during each use of a prepared model, such as autocast.
#pragma once

#include <accel/detail/leaves.hpp>

#include <ATen/core/ivalue.h>

#include <exception>
#include <memory>

namespace accel::detail {

struct ForwardMode;

/// Turns off TorchScript's optimiser for all of a model's methods. After a few calls it would
/// replace operators, which changes the rounding of a resumed run and hides BatchNorm from accel.
void run_as_written(const torch::jit::Module& model);

/// Registers weights and parameter groups that were added to prepared models and optimizers.
/// Collective if there are any.
void follow_changes_before_training();

class ForwardScope {
 public:
  enum class Use : std::uint8_t {
    Call,  ///< A model that is traced only records its operators, until `finish`.
    Member,
    Stage,  ///< The caller has the trace already.
  };

  explicit ForwardScope(const ForwardMode& mode, Use use = Use::Call);
  ForwardScope(const ForwardScope&) = delete;
  ForwardScope& operator=(const ForwardScope&) = delete;
  ~ForwardScope();

  /// Runs what has been recorded, and so gives the results their values. Collective if the model is
  /// split.
  void finish() const;

  /// Under autocast, turns the 16-bit floating tensors in a model's result into float32.
  void widen(const Leaves& result) const;
  void widen(c10::IValue& result) const;

 private:
  struct Active;
  std::unique_ptr<Active> active_;
};

/// Calls `forward` and then finishes the scope, whatever type `forward` returns.
template <typename Forward>
decltype(auto) call_in(const ForwardScope& scope, Forward forward) {
  struct Ending {  // NOLINT(*-special-member-functions)
    const ForwardScope& scope;
    int exceptions = std::uncaught_exceptions();
    ~Ending() noexcept(false) {
      if (std::uncaught_exceptions() == exceptions) scope.finish();
    }
  } const ending{scope};
  return forward();
}

/// A pointer to a module that keeps a `ForwardScope` open for as long as it lives.
template <typename Module>
class ModuleAccess {
 public:
  ModuleAccess(Module* module, const ForwardMode& mode)
      : module_(module), scope_(mode, ForwardScope::Use::Member) {}
  Module* operator->() const { return module_; }

 private:
  Module* module_;
  ForwardScope scope_;
};

}  // namespace accel::detail
