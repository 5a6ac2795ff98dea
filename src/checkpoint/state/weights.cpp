#include "checkpoint/state/weights.hpp"

#include <fmt/ranges.h>

#include <unordered_map>

#include "base/text.hpp"
#include "checkpoint/state/sparse_entries.hpp"
#include "checkpoint/state/tensor_layouts.hpp"
#include "checkpoint/state/values.hpp"
#include "formats/state_dicts.hpp"
#include "parallel/data/sparse_buffers.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"
#include "weights/quantized.hpp"

namespace accel::detail {
namespace {

// `set_data` ties two weights without making them one tensor.
auto memory_key(const at::Tensor& tensor) {
  const bool has_memory = storage_identity(tensor) != nullptr && tensor.numel() > 0;
  return std::tuple(has_memory ? storage_identity(tensor) : identity(tensor),
                    has_memory ? tensor.storage_offset() : 0, tensor.sizes().vec(),
                    has_memory ? tensor.strides().vec() : Shape(), tensor.scalar_type());
}

bool takes_raw_bytes(const at::Tensor& tensor) {
  return is_dense(tensor) && !guard_of(tensor) && !tensor.is_conj() && !tensor.is_neg();
}

uint64_t checksum_of(const StoredTensor& tensor) {
  if (tensor.sparse) return digest_any_layout(read_sparse(tensor).to_sparse().coalesce());
  uint32_t sum = 0;
  tensor.stream([&](std::string_view bytes) { sum = checksum(bytes, sum); });
  return sum;
}

std::string list_names(std::string_view label, const std::vector<std::string>& names) {
  constexpr size_t most = 30;
  if (names.empty()) return {};
  std::vector<std::string> first;
  for (const auto& name : std::span(names).first(std::min(most, names.size())))
    first.push_back(printable(name));
  return fmt::format("\n  {}: {}{}", label, fmt::join(first, ", "),
                     names.size() > most ? fmt::format(" and {} more", names.size() - most) : "");
}

}  // namespace

StateTensor::StateTensor(std::string name, const at::Tensor& own, const WeightStore* owner)
    : names{std::move(name)},
      tensor(own),
      layout(owner != nullptr ? owner->layout_of(own)
                              : Layout(own, make_mesh({1, 1, 1, 1, 1}, 0, 1))),
      store(owner) {}

void StateTensor::require_in(const StoredCheckpoint& checkpoint, const StoredTensor& stored) const {
  for (const Range run : layout.runs(layout.local_elements()))
    checkpoint.require_elements(stored, run, layout.strides);
}

void StateTensor::read(const at::Tensor& target, const StoredTensor& stored) const {
  // This is a copy only if set_data() has given a slice other strides.
  const at::Tensor flat = layout.is_sharded ? untracked(target) : layout.flatten(target);
  Range place;
  for (const Range run : layout.runs(layout.local_elements())) {
    place = {.begin = place.end, .end = place.end + run.size()};
    read_into(flat.narrow(0, place.begin, place.size()), stored, run, layout.strides);
  }
  if (!flat.is_alias_of(target)) target.copy_(flat.as_strided(target.sizes(), layout.strides));
}

std::vector<StateTensor> state_tensors(const ModelTensors& model, const WeightStore* store) {
  std::vector<StateTensor> tensors;
  std::map<decltype(memory_key({})), size_t> places;
  for (const bool is_buffer : {false, true}) {
    for (const auto& [name, tensor] : is_buffer ? model.saved_buffers() : model.parameters) {
      const auto [place, is_new] = places.try_emplace(memory_key(tensor), tensors.size());
      if (is_new) {
        tensors.emplace_back(name, tensor, store).is_buffer = is_buffer;
      } else {
        tensors[place->second].names.push_back(name);
      }
    }
  }
  return tensors;
}

NamedBytes hold_tensors(std::span<const StateTensor> tensors, Snapshot& snapshot) {
  NamedBytes held;
  for (const StateTensor& live : tensors) {
    const at::Tensor local = live.local();
    const bool is_sparse = local.layout() != at::kStrided && !local.is_mkldnn();
    for (const auto& [suffix, part] : is_sparse ? split_sparse(local) : NamedTensors{{"", local}}) {
      const auto tensor = snapshot.hold(part, live.layout, live.names[0]);
      for (const std::string& name : live.names) held.emplace_back(name + suffix, tensor);
    }
  }
  return held;
}

StoredTensors with_model_names(const StoredTensors& stored, const ModelTensors& model) {
  const auto tensors = state_tensors(model, nullptr);
  const auto is_in = [](const StoredTensors& names) {
    return [&names](const StateTensor& live) {
      return std::ranges::any_of(live.names,
                                 [&](const auto& name) { return names.contains(name); });
    };
  };
  if (stored.empty() || tensors.empty() || std::ranges::any_of(tensors, is_in(stored)))
    return stored;

  StoredTensors listed;
  for (size_t index = 0; index < model.parameters.size(); ++index) {
    const auto found = stored.find(std::to_string(index));
    if (found != stored.end()) listed[model.parameters[index].first] = found->second;
  }
  if (listed.size() == stored.size() && listed.size() == model.parameters.size()) return listed;

  constexpr int most_wrappers = 4;
  StoredTensors inner = stored;
  for (int wrapper = 0; wrapper < most_wrappers; ++wrapper) {
    const std::string& first = inner.begin()->first;
    inner = tensors_below(inner, first.substr(0, first.find('.')));
    if (inner.size() != stored.size()) break;
    if (std::ranges::all_of(tensors, is_in(inner))) return inner;
  }
  return stored;
}

bool Differences::compare(const std::string& name, const StoredTensor& stored,
                          const StateTensor& live) {
  const at::Tensor& tensor = live.tensor;
  const bool converts =
      stored.type.bits >= 8 && (tensor.is_complex() || !stored.type.name.starts_with("complex"));
  if (converts && live.layout.sizes == stored.shape && !tensor.is_meta()) {
    if (stored.sparse) read_sparse(stored);  // Its indices are checked before anything changes.
    return true;
  }
  misshapen.push_back(fmt::format("{} is {} in the file but {}{}{} here", name, stored.describe(),
                                  dtype_name(tensor.scalar_type()), live.layout.sizes,
                                  tensor.is_meta() ? " on the meta device" : ""));
  return false;
}

void Differences::require_none(std::string_view subject, std::string_view remedy) const {
  const std::string lists = list_names("missing", keys.missing_keys) +
                            list_names("unexpected", keys.unexpected_keys) +
                            list_names("misshapen", misshapen);
  if (!lists.empty()) fail("{}{}{}{}", subject, lists, remedy.empty() ? "" : "\n", remedy);
}

WeightLoad::WeightLoad(std::vector<StateTensor> tensors, const StoredTensors& entries,
                       Differences& differences) {
  const StoredTensors stored = join_sparse(entries);
  std::set<const StoredTensor*> used;
  for (StateTensor& live : tensors) {
    std::shared_ptr<const StoredTensor> source;
    for (const std::string& name : live.names) {
      const auto found = stored.find(name);
      if (found == stored.end() || found->second == source) continue;
      used.insert(found->second.get());
      if (!differences.compare(name, *found->second, live)) continue;
      if (source && checksum_of(*source) != checksum_of(*found->second)) {
        differences.misshapen.push_back(fmt::format(
            "{} is tied to {} here but has other values in the file", name, live.names[0]));
      }
      source = found->second;
    }
    if (std::ranges::none_of(live.names, [&](const auto& name) { return stored.contains(name); })) {
      differences.keys.missing_keys.push_back(live.names[0]);
    }
    if (source && !live.layout.is_partial() && is_expanded(live.tensor) &&
        !can_hold(live.tensor, read_tensor(*source))) {
      differences.misshapen.push_back(fmt::format(
          "{} was made by expand() here, but its values in the file do not repeat. Register a "
          "clone() of it",
          live.names[0]));
    }
    if (source) pairs_.emplace_back(std::move(live), source);
  }
  for (const auto& [name, tensor] : stored) {
    if (!used.contains(tensor.get()) && !is_extra_state(name))
      differences.keys.unexpected_keys.push_back(name);
  }
}

void WeightLoad::require_present(const StoredCheckpoint& checkpoint) const {
  for (const auto& [live, stored] : pairs_) live.require_in(checkpoint, *stored);
}

void WeightLoad::apply() const {
  const at::NoGradGuard no_grad;
  for (const auto& [live, stored] : pairs_) {
    if (!live.layout.is_here()) continue;
    const Weight* weight = live.store != nullptr ? live.store->find(live.tensor) : nullptr;
    if (weight != nullptr && weight->is_quantized() && guard_of(live.tensor)) {
      assign_quantized(live.tensor, read_tensor(*stored));
    } else if (const at::Tensor exact = live.local();
               live.layout.is_partial() || takes_raw_bytes(exact)) {
      live.read(exact, *stored);
    } else {
      // A sparse tensor shares no memory with its detached self once it is given other indices.
      assign_values(exact.layout() == at::kStrided ? exact : live.tensor,
                    stored->sparse ? read_sparse(*stored) : read_tensor(*stored));
    }
    if (!live.tensor.is_inference()) bump_version(live.tensor);
  }
}

void WeightLoad::publish(const WeightStore& store) const {
  WeightList sharded;
  for (const auto& [live, stored] : pairs_) {
    if (live.layout.is_sharded) sharded.push_back(store.find(live.tensor));
  }
  store.publish(sharded, "loading weights");
}

}  // namespace accel::detail
