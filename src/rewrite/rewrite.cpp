#include "rewrite/rewrite.hpp"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "torch_internals/autograd.hpp"

namespace accel::detail {
namespace {

std::mutex default_rewrites_mutex;
std::shared_ptr<const Rewrites> default_rewrites;

thread_local std::shared_ptr<const Rewrites> scope_rewrites;
// The index of the first rewrite that sees this thread's calls.
thread_local size_t rewrite_position = 0;
// The backward pass in which the innermost scope began.
thread_local int scope_backward = -1;

std::atomic<const Rewrite*> outermost_rewrite = nullptr;
thread_local bool is_inside_outermost = false;

}  // namespace

Rewrites::Rewrites(std::vector<std::shared_ptr<const Rewrite>> rewrites)
    : rewrites_(std::move(rewrites)) {
  std::ranges::stable_sort(rewrites_, {}, &Rewrite::phase);
  for (const auto& rewrite : rewrites_) {
    auto& handles = operators_.emplace_back();
    for (const std::string& name : rewrite->operators())
      handles.push_back(hook_operator(name, handle));
  }
}

void Rewrites::set_default(std::shared_ptr<const Rewrites> rewrites) {
  set_hooks_enabled(has_outermost() || (rewrites && !rewrites->rewrites_.empty()));
  const std::scoped_lock lock(default_rewrites_mutex);
  default_rewrites = std::move(rewrites);
}

void Rewrites::set_outermost(const Rewrite& rewrite) {
  for (const std::string& name : rewrite.operators()) hook_operator(name, handle);
  outermost_rewrite = &rewrite;
  set_hooks_enabled(true);
}

bool Rewrites::has_outermost() { return outermost_rewrite != nullptr; }

const std::shared_ptr<const Rewrites>& Rewrites::none() {
  static const auto empty =
      std::make_shared<const Rewrites>(std::vector<std::shared_ptr<const Rewrite>>());
  return empty;
}

bool Rewrites::has(Rewrite::Phase phase) const {
  return std::ranges::count(rewrites_, phase, &Rewrite::phase) > 0;
}

bool Rewrites::acts_on(const c10::OperatorHandle& handle) const {
  return std::ranges::any_of(operators_,
                             [&](const auto& own) { return std::ranges::count(own, handle) > 0; });
}

bool Rewrites::looks_up_weights() const {
  return (has_outermost() && (*outermost_rewrite).looks_up_weights()) ||
         std::ranges::any_of(rewrites_, &Rewrite::looks_up_weights);
}

void Rewrites::handle(const HookedCall& call) {
  auto rewrites = scope_rewrites;
  if (!rewrites) {
    const std::scoped_lock lock(default_rewrites_mutex);
    rewrites = default_rewrites;
  }
  const auto pass_on = [&] {
    rewrites ? rewrites->apply_from(rewrite_position, call, /*is_rewritten=*/false) : call.run();
  };
  const Rewrite* first = outermost_rewrite;
  if (first == nullptr || is_inside_outermost || rewrites == none()) return pass_on();
  is_inside_outermost = true;
  const auto leave = c10::make_scope_exit([] { is_inside_outermost = false; });
  first->apply(call, pass_on);
}

void Rewrites::apply_from(size_t first, const HookedCall& call, bool is_rewritten) const {
  size_t index = first;
  while (index < rewrites_.size() && std::ranges::count(operators_[index], call.handle()) == 0)
    ++index;
  if (index >= rewrites_.size() && !is_rewritten) return call.run();
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(rewrite_position, index + 1)] { rewrite_position = outer; });
  if (index >= rewrites_.size()) return call.run();
  rewrites_[index]->apply(call, [&] { apply_from(index + 1, call, /*is_rewritten=*/true); });
}

RewriteScope::RewriteScope(std::shared_ptr<const Rewrites> rewrites)
    : outer_(std::exchange(scope_rewrites, std::move(rewrites))),
      outer_position_(std::exchange(rewrite_position, 0)),
      was_inside_outermost_(std::exchange(is_inside_outermost, false)),
      outer_backward_(std::exchange(scope_backward, current_backward())),
      had_hooks_(set_hooks_enabled(true)) {}

RewriteScope::~RewriteScope() {
  scope_rewrites = std::move(outer_);
  rewrite_position = outer_position_;
  is_inside_outermost = was_inside_outermost_;
  scope_backward = outer_backward_;
  set_hooks_enabled(had_hooks_ || Rewrites::has_outermost());
}

std::shared_ptr<const Rewrites> RewriteScope::active() { return scope_rewrites; }

bool is_in_forward() {
  return !is_in_backward() || current_backward() == scope_backward || is_in_programs_function();
}

}  // namespace accel::detail
