#include "optim/optimizer_state.hpp"

#include <accel/detail/stateful.hpp>
#include <accel/sharding.hpp>
#include <accel/sparse_adam.hpp>

#include <c10/util/ScopeExit.h>
#include <torch/optim.h>

#include <map>
#include <typeindex>
#include <unordered_set>

#include "optim/own_optimizers.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {

namespace {

using namespace torch::optim;

// For each class that `prepare` has seen, whether it has members that it does not save.
std::map<std::type_index, bool> optimizer_classes;

template <typename Options>
OptionFields adam_options(Options& adam) {
  return {{"lr", &adam.lr()},
          {"betas", &adam.betas()},
          {"eps", &adam.eps()},
          {"weight_decay", &adam.weight_decay()},
          {"amsgrad", &adam.amsgrad()}};
}

template <typename State>
StateFields adam_state(State& adam) {
  return {&adam.step(),
          {{"exp_avg", &adam.exp_avg()},
           {"exp_avg_sq", &adam.exp_avg_sq()},
           {"max_exp_avg_sq", &adam.max_exp_avg_sq()}}};
}

}  // namespace

bool is_element_wise(const Optimizer& optimizer) {
  return make_state(optimizer) != nullptr ||
         dynamic_cast<const ElementWiseOptimizer*>(&optimizer) != nullptr;
}

void note_optimizer_class(const std::type_info& type, bool has_unsaved_members) {
  optimizer_classes[type] = has_unsaved_members;
}

std::optional<bool> hides_members(const Optimizer& optimizer) {
  const auto known = optimizer_classes.find(typeid(optimizer));
  return known != optimizer_classes.end() ? std::optional(known->second) : std::nullopt;
}

std::vector<at::Tensor*> tensors_in(OptimizerParamState& state) {
  std::vector<at::Tensor*> tensors;
  for (const auto& [name, tensor] : fields_of(state).tensors) {
    if (tensor->defined()) tensors.push_back(tensor);
  }
  return tensors;
}

std::optional<double> rate_of(const OptimizerOptions& options) try {
  return options.get_lr();
} catch (const c10::Error&) {
  return std::nullopt;
}

void load_archive(Optimizer& optimizer, torch::serialize::InputArchive& archive) {
  // LibTorch moves a tied weight's state in once for each listing, and so leaves a null pointer.
  std::unordered_set<void*> seen;
  std::vector<std::pair<at::Tensor*, at::Tensor>> repeats;
  for (auto& group : optimizer.param_groups()) {
    for (at::Tensor& weight : group.params()) {
      if (!seen.insert(identity(weight)).second)
        repeats.emplace_back(&weight, std::exchange(weight, weight.detach()));
    }
  }
  const auto list_again = c10::make_scope_exit([&] {
    for (const auto& [place, weight] : repeats)
      optimizer.state().erase(identity(std::exchange(*place, weight)));
  });
  auto earlier = std::exchange(optimizer.state(), {});
  try {
    optimizer.load(archive);
  } catch (...) {
    optimizer.state() = std::move(earlier);
    throw;
  }
}

OptionFields fields_of(OptimizerOptions& options) {
  if (auto* adam = dynamic_cast<AdamOptions*>(&options)) return adam_options(*adam);
  if (auto* adamw = dynamic_cast<AdamWOptions*>(&options)) return adam_options(*adamw);
  if (auto* sparse = dynamic_cast<SparseAdamOptions*>(&options)) {
    return {{"lr", &sparse->lr()},
            {"betas", &sparse->betas()},
            {"eps", &sparse->eps()},
            {"maximize", &sparse->maximize()}};
  }
  if (auto* sgd = dynamic_cast<SGDOptions*>(&options)) {
    return {{"lr", &sgd->lr()},
            {"momentum", &sgd->momentum()},
            {"dampening", &sgd->dampening()},
            {"weight_decay", &sgd->weight_decay()},
            {"nesterov", &sgd->nesterov()}};
  }
  if (auto* adagrad = dynamic_cast<AdagradOptions*>(&options)) {
    return {{"lr", &adagrad->lr()},
            {"lr_decay", &adagrad->lr_decay()},
            {"weight_decay", &adagrad->weight_decay()},
            {"initial_accumulator_value", &adagrad->initial_accumulator_value()},
            {"eps", &adagrad->eps()}};
  }
  if (auto* rmsprop = dynamic_cast<RMSpropOptions*>(&options)) {
    return {{"lr", &rmsprop->lr()},
            {"alpha", &rmsprop->alpha()},
            {"eps", &rmsprop->eps()},
            {"weight_decay", &rmsprop->weight_decay()},
            {"momentum", &rmsprop->momentum()},
            {"centered", &rmsprop->centered()}};
  }
  return own_fields(options);
}

StateFields fields_of(OptimizerParamState& state) {
  if (auto* own = dynamic_cast<OwnState*>(&state)) return own->fields();
  if (auto* adam = dynamic_cast<AdamParamState*>(&state)) return adam_state(*adam);
  if (auto* adamw = dynamic_cast<AdamWParamState*>(&state)) return adam_state(*adamw);
  if (auto* sparse = dynamic_cast<SparseAdamParamState*>(&state))
    return {&sparse->step(),
            {{"exp_avg", &sparse->exp_avg()}, {"exp_avg_sq", &sparse->exp_avg_sq()}}};
  if (auto* sgd = dynamic_cast<SGDParamState*>(&state))
    return {nullptr, {{"momentum_buffer", &sgd->momentum_buffer()}}};
  if (auto* adagrad = dynamic_cast<AdagradParamState*>(&state))
    return {&adagrad->step(), {{"sum", &adagrad->sum()}}};
  if (auto* rmsprop = dynamic_cast<RMSpropParamState*>(&state)) {
    return {&rmsprop->step(),
            {{"square_avg", &rmsprop->square_avg()},
             {"momentum_buffer", &rmsprop->momentum_buffer()},
             {"grad_avg", &rmsprop->grad_avg()}}};
  }
  return {};
}

std::vector<const char*> needed_fields(OptimizerOptions& options) {
  if (dynamic_cast<AdagradOptions*>(&options) != nullptr) return {"sum"};
  if (dynamic_cast<SparseAdamOptions*>(&options) != nullptr) return {"exp_avg", "exp_avg_sq"};
  std::vector<const char*> needed = own_needed_fields(options);
  if (const auto* rmsprop = dynamic_cast<RMSpropOptions*>(&options)) {
    needed = {"square_avg"};
    if (rmsprop->momentum() > 0) needed.push_back("momentum_buffer");
    if (rmsprop->centered()) needed.push_back("grad_avg");
  }
  for (const auto& [name, field] : fields_of(options)) {
    if (name != std::string_view("amsgrad")) continue;
    needed = {"exp_avg", "exp_avg_sq"};
    if (*std::get<bool*>(field)) needed.push_back("max_exp_avg_sq");
  }
  return needed;
}

std::unique_ptr<OptimizerParamState> make_state(const Optimizer& optimizer) {
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(SGD)) return std::make_unique<SGDParamState>();
  if (type == typeid(Adam)) return std::make_unique<AdamParamState>();
  if (type == typeid(AdamW)) return std::make_unique<AdamWParamState>();
  if (type == typeid(SparseAdam)) return std::make_unique<SparseAdamParamState>();
  if (type == typeid(Adagrad)) return std::make_unique<AdagradParamState>();
  if (type == typeid(RMSprop)) return std::make_unique<RMSpropParamState>();
  return is_own_optimizer(optimizer) ? std::make_unique<OwnState>() : nullptr;
}

}  // namespace accel::detail
