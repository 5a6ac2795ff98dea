#include <accel/detail/forward.hpp>

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/api/module.h>

namespace accel::detail {
namespace {

using torch::jit::GraphFunction;

// An explicit instantiation may name private members. If it is renamed, this fails to compile.
template <auto Executors>
struct ExecutorAccess {
  friend void drop_executors(GraphFunction& function) { (function.*Executors).fill(std::nullopt); }
};
void drop_executors(GraphFunction& function);
template struct ExecutorAccess<&GraphFunction::executors_>;

}  // namespace

void run_as_written(const torch::jit::Module& model) {
  for (const torch::jit::Module& module : model.modules()) {
    for (const torch::jit::Method& method : module.get_methods()) {
      GraphFunction* function = torch::jit::tryToGraphFunction(method.function());
      if (function == nullptr) continue;
      function->_set_initial_executor_execution_mode(torch::jit::ExecutorExecutionMode::SIMPLE);
      drop_executors(*function);  // It may have run, and been optimised, already.
    }
  }
}

}  // namespace accel::detail
