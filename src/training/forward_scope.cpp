#include "training/forward_scope.hpp"

#include "parallel/traced_call.hpp"
#include "rewrite/recomputation.hpp"
#include "state/random_streams.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/warnings.hpp"

namespace accel::detail {
namespace {

thread_local bool is_member_statement = false;

at::Tensor widened(const at::Tensor& tensor) {
  const bool narrow = tensor.defined() && tensor.is_floating_point() && tensor.element_size() == 2;
  return narrow ? tensor.to(at::kFloat) : tensor;
}

// Containers are copied, since the module may hold them too.
c10::IValue widened(const c10::IValue& value) {
  if (value.isTensor()) return widened(value.toTensor());
  if (value.isTuple()) {
    std::vector<c10::IValue> items;
    for (const c10::IValue& item : value.toTupleRef().elements()) items.push_back(widened(item));
    return c10::ivalue::Tuple::createNamed(std::move(items), value.toTupleRef().type());
  }
  if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t index = 0; index < list.size(); ++index) list.set(index, widened(list.get(index)));
    return list;
  }
  if (value.isGenericDict()) {
    auto dict = value.toGenericDict().copy();
    for (const auto& entry : dict) entry.setValue(widened(entry.value()));
    return dict;
  }
  return value;
}

}  // namespace

struct ForwardScope::Active {
  WithoutRepeatedWarnings warnings;
  /// Of the model whose forward() has called this one.
  std::shared_ptr<void> pause = Recorder::active() != nullptr
                                    ? Recorder::active()->interrupt("calls another prepared model")
                                    : nullptr;
  RandomScope own_numbers{RandomScope::Kind::Call};
  std::optional<AutocastScope> autocast;
  std::optional<RewriteScope> rewrites;
  std::optional<TracedCall> traced;
  bool was_member_statement = false;
};

ForwardScope::ForwardScope(const ForwardMode& mode, Use use) : active_(std::make_unique<Active>()) {
  restart_segments();
  active_->was_member_statement =
      std::exchange(is_member_statement, use == Use::Member && at::GradMode::is_enabled());
  if (mode.autocast && !AutocastState::current(mode.device).forbidden) {
    active_->autocast.emplace(AutocastState{
        .device = mode.device, .enabled = true, .dtype = *mode.autocast, .caches = true});
  }
  active_->rewrites.emplace(mode.rewrites.lock());
  if (auto traced = mode.traced.lock(); traced && use == Use::Call && traced->traces_call())
    active_->traced.emplace(std::move(traced), TracedCall::Use::Whole);
}

void ForwardScope::finish() const {
  if (active_->traced) active_->traced->finish();
  active_->traced.reset();
}

ForwardScope::~ForwardScope() { is_member_statement = active_->was_member_statement; }

bool is_in_member_statement() { return is_member_statement; }

void ForwardScope::widen(const Leaves& result) const {
  if (!active_->autocast) return;
  for (at::Tensor* tensor : result.tensors) *tensor = widened(*tensor);
}

void ForwardScope::widen(c10::IValue& result) const {
  if (active_->autocast) result = widened(result);
}

}  // namespace accel::detail
