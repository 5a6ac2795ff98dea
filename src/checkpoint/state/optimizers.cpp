#include "checkpoint/state/optimizers.hpp"

#include <accel/detail/codec.hpp>
#include <accel/detail/stateful.hpp>
#include <accel/sparse_adam.hpp>

#include <ATen/Functions.h>
#include <torch/optim.h>

#include "base/machine.hpp"
#include "checkpoint/state/matching.hpp"
#include "checkpoint/state/values.hpp"
#include "optim/initial_rates.hpp"
#include "optim/optimizer_state.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using namespace torch::optim;
using Kind = Datum::Kind;

std::string apart_name(std::string_view field, std::string_view weight) {
  return fmt::format("{}:{}", field, weight);
}

Datum describe_options(OptimizerOptions& options) {
  const bool is_sparse_adam = typeid(options) == typeid(SparseAdamOptions);
  Datum group = is_sparse_adam ? Datum::dict() : Datum::dict({{"maximize", false}});
  for (const auto& [name, field] : fields_of(options)) {
    if (const auto* pair = std::get_if<std::tuple<double, double>*>(&field)) {
      group.add(name, Datum::tuple({std::get<0>(**pair), std::get<1>(**pair)}));
    } else if (const auto* count = std::get_if<int64_t*>(&field)) {
      group.add(name, **count);
    } else {
      const auto* flag = std::get_if<bool*>(&field);
      group.add(name, flag != nullptr ? Datum(**flag) : Datum(*std::get<double*>(field)));
    }
  }
  if (group.find("betas") != nullptr && !is_sparse_adam)
    group.add("decoupled_weight_decay", typeid(options) == typeid(AdamWOptions));
  return group;
}

std::shared_ptr<OptimizerOptions> read_options(const OptimizerOptions& present, const Datum& group,
                                               std::string_view subject) {
  std::shared_ptr<OptimizerOptions> options = present.clone();
  for (const auto& [name, field] : fields_of(*options)) {
    const Datum* value = group.find(name);
    if (value == nullptr)
      fail("{}: it has no {}, so it is another kind of optimizer's", subject, name);
    if (const auto* pair = std::get_if<std::tuple<double, double>*>(&field)) {
      if (value->items().size() != 2) throw Malformed("its {} is not a pair", name);
      **pair = {value->items()[0].number(), value->items()[1].number()};
    } else if (const auto* flag = std::get_if<bool*>(&field)) {
      **flag = value->integer() != 0;
    } else if (const auto* count = std::get_if<int64_t*>(&field)) {
      **count = value->integer();
    } else {
      *std::get<double*>(field) = value->number();
    }
  }
  if (typeid(present) == typeid(SparseAdamOptions)) {
    if (group.find("weight_decay") == nullptr) return options;
    fail("{}: it has a weight_decay, so it is another kind of optimizer's", subject);
  }
  if (const Datum* flag = group.find("maximize"); flag != nullptr && flag->integer() != 0) {
    fail("{}: it maximizes, which LibTorch's optimizers cannot", subject);
  }
  const Datum* decoupled = group.find("decoupled_weight_decay");
  if (decoupled != nullptr && group.at("weight_decay").number() != 0 &&
      (decoupled->integer() != 0) != (typeid(present) == typeid(AdamWOptions))) {
    fail("{}: its weight decay is that of {}", subject,
         decoupled->integer() != 0 ? "AdamW" : "Adam");
  }
  return options;
}

Datum describe_state(OptimizerParamState& state, const StateTensor& weight, Snapshot& snapshot,
                     NamedBytes* apart) {
  const StateFields fields = fields_of(state);
  Datum described = Datum::dict();
  if (typeid(state) == typeid(SparseAdamParamState)) {
    described.add("step", *fields.step);  // Python keeps only this one's as a number.
  } else if (fields.step != nullptr) {
    // Python counts in float32, which is exact only so far.
    const auto dtype = *fields.step <= (int64_t{1} << 24) ? at::kFloat : at::kDouble;
    described.add("step", snapshot.hold(at::scalar_tensor(*fields.step, dtype)));
  }
  for (const auto& [name, tensor] : fields.tensors) {
    if (!tensor->defined()) continue;
    auto held = snapshot.hold(*tensor, weight.layout, weight.names[0]);
    if (apart != nullptr) apart->emplace_back(apart_name(name, weight.names[0]), held);
    described.add(name, apart != nullptr ? Datum() : Datum(held));
  }
  for (const auto& [name, vector] : fields.vectors) {
    if (vector->defined()) described.add(name, snapshot.hold(*vector));
  }
  return described;
}

// A state's step, the names of its tensors, and its small vectors.
using StateOutline =
    std::tuple<int64_t, std::vector<std::string>, std::map<std::string, std::vector<double>>>;

StateOutline outline_of(OptimizerParamState& state) {
  const StateFields fields = fields_of(state);
  std::vector<std::string> names;
  for (const auto& [name, tensor] : fields.tensors) {
    if (tensor->defined()) names.emplace_back(name);
  }
  std::map<std::string, std::vector<double>> vectors;
  for (const auto& [name, vector] : fields.vectors) {
    if (!vector->defined()) continue;
    const at::Tensor values = vector->to(at::kCPU, at::kDouble).contiguous();
    std::ranges::copy(std::span(values.const_data_ptr<double>(), values.numel()),
                      std::back_inserter(vectors[name]));
  }
  return {fields.step != nullptr ? *fields.step : 0, names, vectors};
}

std::unique_ptr<OptimizerParamState> state_like(const Optimizer& optimizer,
                                                const StateOutline& outline, at::ScalarType dtype) {
  const auto& [step, names, vectors] = outline;
  auto state = make_state(optimizer);
  const StateFields fields = fields_of(*state);
  if (fields.step != nullptr) *fields.step = step;
  for (const auto& [name, tensor] : fields.tensors) {
    if (std::ranges::count(names, name) > 0) *tensor = at::empty({0}, dtype);
  }
  for (const auto& [name, vector] : fields.vectors) {
    if (vectors.contains(name)) *vector = at::tensor(vectors.at(name), at::kDouble);
  }
  return state;
}

// Each weight with the first model that has it, by its identity.
auto weights_of(std::span<const ModelTensors> models, const WeightStore& store) {
  std::unordered_map<void*, std::pair<size_t, StateTensor>> known;
  for (size_t model = 0; model < models.size(); ++model) {
    for (const auto& [name, weight] : models[model].parameters) {
      const auto [entry, is_new] =
          known.try_emplace(identity(weight), model, StateTensor(name, weight, &store));
      auto& [owner, live] = entry->second;
      if (!is_new && owner == model) live.names.push_back(name);
    }
  }
  return known;
}

}  // namespace

OptimizerWeights::OptimizerWeights(Optimizer& optimizer, std::span<const ModelTensors> models,
                                   const WeightStore& store) {
  auto known = weights_of(models, store);
  std::set<size_t> owners;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& weight : group.params()) {
      if (!known.contains(identity(weight))) {
        loose.emplace_back(fmt::format("#{}", loose.size()), weight, &store);
        known.try_emplace(identity(weight), models.size(), loose.back());
      }
      owners.insert(known.at(identity(weight)).first);
    }
  }
  owners.erase(models.size());
  for (const auto& group : optimizer.param_groups()) {
    groups.emplace_back();
    for (const at::Tensor& weight : group.params()) {
      const auto& [owner, live] = known.at(identity(weight));
      for (std::string& name : groups.back().emplace_back(live).names) {
        if (owners.size() > 1 && owner < models.size()) name = fmt::format("{}:{}", owner, name);
      }
    }
  }
}

bool has_known_state(const Optimizer& optimizer) { return make_state(optimizer) != nullptr; }

void require_own_state_saved(const Optimizer& optimizer, const Datum& saved, bool has_stepped) {
  const std::string name = c10::demangle(typeid(optimizer).name());
  if (saved.keys().empty() && !optimizer.state().empty())
    fail("{} has state that it does not save. Implement its save() and load().", name);
  // One that was prepared through a reference to its base class is known only by what it writes.
  if (hides_members(optimizer).value_or(has_stepped && saved.keys().empty())) {
    fail(
        "{} may have state in members that it does not save. Implement its save() and load(). If "
        "no member ever changes, let save() write any one entry.",
        name);
  }
}

ForeignStates outline_foreign_states(Optimizer& optimizer, const WeightStore& store) {
  ForeignStates foreign;
  if (store.job().groups.pipeline->size() == 1 || !has_known_state(optimizer)) return foreign;
  // By the weight's place in the optimizer.
  std::map<int64_t, StateOutline> own;
  std::vector<at::Tensor> weights;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& weight : group.params()) {
      const auto state = optimizer.state().find(identity(weights.emplace_back(weight)));
      if (state != optimizer.state().end())
        own[std::ssize(weights) - 1] = outline_of(*state->second);
    }
  }
  const auto all = store.job().groups.pipeline->all_gather_bytes(encode(own));
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    for (const auto& [place, outline] : decode<decltype(own)>(all[rank])) {
      const Layout layout = store.layout_of(weights.at(place));
      if (layout.is_here() || !layout.is_on(rank)) continue;
      foreign[identity(weights[place])] = state_like(optimizer, outline, layout.dtype);
    }
  }
  return foreign;
}

Datum describe_optimizer(Optimizer& optimizer, const OptimizerWeights& weights,
                         const ForeignStates& foreign, Snapshot& snapshot, NamedBytes* apart) {
  Datum states = Datum::dict();
  Datum groups = Datum::list();
  std::unordered_map<void*, int64_t> keys;
  for (size_t index = 0; index < weights.groups.size(); ++index) {
    Datum own_keys = Datum::list();
    Datum names = Datum::list();
    for (const StateTensor& weight : weights.groups[index]) {
      const auto [key, is_new] = keys.try_emplace(identity(weight.tensor), std::ssize(keys));
      if (!is_new) continue;
      own_keys.add(key->second);
      names.add(weight.names[0]);
      OptimizerParamState* state = nullptr;
      if (const auto found = foreign.find(key->first); found != foreign.end())
        state = found->second.get();
      if (const auto found = optimizer.state().find(key->first); found != optimizer.state().end())
        state = found->second.get();
      if (state != nullptr)
        states.add(key->second, describe_state(*state, weight, snapshot, apart));
    }
    Datum group = describe_options(optimizer.param_groups()[index].options());
    if (const double rate = initial_rate(optimizer, index); rate != group.at("lr").number())
      group.add("initial_lr", rate);
    group.add("params", std::move(own_keys));
    group.add("param_names", std::move(names));
    groups.add(std::move(group));
  }
  return Datum::dict({{"state", std::move(states)}, {"param_groups", std::move(groups)}});
}

std::function<void()> plan_options(Optimizer& optimizer, const Datum& saved, size_t first,
                                   std::string_view subject) {
  if (saved.find("param_groups") == nullptr) fail("{}: it is another kind of optimizer's", subject);
  const auto& groups = saved.at("param_groups").items();
  std::vector<std::tuple<size_t, std::shared_ptr<OptimizerOptions>, double>> changes;
  for (size_t index = first; index < std::min(groups.size(), optimizer.param_groups().size());
       ++index) {
    const auto options =
        read_options(optimizer.param_groups()[index].options(), groups[index], subject);
    const Datum* initial = groups[index].find("initial_lr");
    changes.emplace_back(index, options,
                         initial != nullptr ? initial->number() : options->get_lr());
  }
  return [&optimizer, changes] {
    for (const auto& [index, options, initial] : changes) {
      // In place, since the program may hold a reference to them.
      const auto targets = fields_of(optimizer.param_groups()[index].options());
      const auto sources = fields_of(*options);
      for (size_t field = 0; field < targets.size(); ++field) {
        std::visit([&]<typename T>(T* target) { *target = *std::get<T*>(sources[field].second); },
                   targets[field].second);
      }
      note_scaled_rate(optimizer, index, initial, options->get_lr());
    }
  };
}

OptimizerLoad::OptimizerLoad(Optimizer& optimizer, const OptimizerWeights& weights,
                             const Datum& saved, const StoredTensors& apart,
                             std::string_view subject)
    : optimizer_(&optimizer) {
  const auto& groups = saved.at("param_groups").items();
  if (groups.size() != weights.groups.size()) {
    fail("{}: it has {} parameter group(s), and the optimizer {}", subject, groups.size(),
         weights.groups.size());
  }
  Differences differences;
  const auto matches = match_groups(weights.groups, saved, subject, differences);
  std::set<void*> seen;
  for (size_t index = 0; index < groups.size(); ++index) {
    const auto needed = needed_fields(
        *read_options(optimizer.param_groups()[index].options(), groups[index], subject));
    for (const auto& [weight, state, name] : matches[index]) {
      if (state != nullptr && seen.insert(identity(weight->tensor)).second)
        add_entry(*weight, name, *state, apart, needed, differences);
    }
  }
  differences.require_none(subject);
}

void OptimizerLoad::add_entry(const StateTensor& weight, const std::string& name,
                              const Datum& state, const StoredTensors& apart,
                              std::span<const char* const> needed, Differences& differences) {
  const auto blank = make_state(*optimizer_);
  const StateFields fields = fields_of(*blank);
  Entry entry{.weight = weight, .step = fields.step != nullptr ? state.at("step").integer() : 0};
  for (const auto& [field, tensor] : fields.tensors) {
    const Datum* inside = state.find(field);
    const auto outside = apart.find(apart_name(field, name));
    if (inside == nullptr && outside == apart.end()) continue;
    const auto stored = inside != nullptr ? inside->stored() : outside->second;
    if (differences.compare(apart_name(field, name), *stored, weight))
      entry.tensors[field] = stored;
  }
  for (const auto& [field, vector] : fields.vectors) {
    if (const Datum* saved = state.find(field)) entry.tensors[field] = saved->stored();
  }
  // Older versions of Python's SGD keep None without momentum.
  if (fields.step == nullptr && entry.tensors.empty()) return;
  for (const char* field : needed) {
    if (state.find(field) == nullptr && !apart.contains(apart_name(field, name))) {
      differences.keys.missing_keys.push_back(apart_name(field, name));
    }
  }
  if (weight.layout.is_here()) entries_.push_back(std::move(entry));
}

void OptimizerLoad::require_present(const StoredCheckpoint& checkpoint) const {
  for (const Entry& entry : entries_) {
    for (const auto& [field, stored] : entry.tensors) {
      if (stored->shape == entry.weight.layout.sizes) entry.weight.require_in(checkpoint, *stored);
    }
  }
}

void OptimizerLoad::apply() const {
  for (const auto& [weight, step, tensors] : entries_) {
    auto state = make_state(*optimizer_);
    const StateFields fields = fields_of(*state);
    if (fields.step != nullptr) *fields.step = step;
    const at::Tensor local = weight.local();
    for (const auto& [field, tensor] : fields.tensors) {
      if (!tensors.contains(field)) continue;
      *tensor = weight.layout.is_sharded
                    ? at::empty_like(local)
                    : at::empty_strided(local.sizes(), weight.layout.strides, local.options());
      // Page faults would take nearly half the time of reading into new memory.
      if (tensor->is_cpu())
        prefer_huge_pages(tensor->data_ptr(), static_cast<int64_t>(tensor->nbytes()));
      weight.read(*tensor, *tensors.at(field));
    }
    for (const auto& [field, vector] : fields.vectors) {
      if (tensors.contains(field)) *vector = read_tensor(*tensors.at(field));
    }
    optimizer_->state()[identity(weight.tensor)] = std::move(state);
  }
}

}  // namespace accel::detail
