#include "torch_internals/opaque_call.hpp"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

namespace accel::detail {
namespace {

thread_local c10::function_ref<std::vector<at::Tensor>()> opaque_work;

std::vector<at::Tensor> run_opaque_work(at::TensorList /*inputs*/) {
  TORCH_CHECK(opaque_work, "only accel itself can call accel::opaque_call");
  const c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset |
                                                 c10::autocast_dispatch_keyset);
  return std::exchange(opaque_work, {})();
}

auto define_opaque_call() {
  // It is never destroyed, since other threads may be inside the operator.
  auto* const library =
      new torch::Library(torch::Library::FRAGMENT, "accel", std::nullopt, __FILE__, __LINE__);
  library->def("opaque_call(Tensor[] inputs) -> Tensor[]");
  library->impl("opaque_call", torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(run_opaque_work)));
  library->impl("opaque_call",
                torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow("accel::opaque_call", "")
      .typed<decltype(run_opaque_work)>();
}

}  // namespace

std::vector<at::Tensor> call_opaquely(at::TensorList inputs,
                                      c10::function_ref<std::vector<at::Tensor>()> work) {
  static const auto handle = define_opaque_call();
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(opaque_work, work)] { opaque_work = outer; });
  return handle.call(inputs);
}

}  // namespace accel::detail
