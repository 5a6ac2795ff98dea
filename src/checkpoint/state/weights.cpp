#include "checkpoint/state/weights.hpp"

#include <fmt/ranges.h>

#include <unordered_map>

#include "base/text.hpp"
#include "checkpoint/state/values.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"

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

uint32_t checksum_of(const StoredTensor& tensor) {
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

const ShardLayout* LiveTensor::layout() const {
  return parameter != nullptr && parameter->sharded ? &parameter->sharded->layout() : nullptr;
}

at::Tensor LiveTensor::exact() const {
  if (parameter == nullptr) return tensor.detach();
  return parameter->sharded ? untracked(parameter->sharded->current()) : parameter->exact_values();
}

Range LiveTensor::part() const {
  return layout() != nullptr ? layout()->part : Range{.end = tensor.numel()};
}

Shape LiveTensor::order() const {
  if (layout() != nullptr) return layout()->strides;
  return is_dense(tensor) ? tensor.strides().vec() : row_major(tensor.sizes().vec());
}

std::vector<LiveTensor> live_tensors(const ModelTensors& model, DataParallel* engine) {
  std::unordered_map<void*, Parameter*> disguised;
  for (Parameter* parameter :
       engine != nullptr ? engine->parameters() : std::vector<Parameter*>()) {
    if ((parameter->master || parameter->sharded) && !parameter->is_summoned) {
      disguised[identity(parameter->original)] = parameter;
    }
  }
  std::vector<LiveTensor> tensors;
  std::map<decltype(memory_key({})), size_t> places;
  for (const bool is_buffer : {false, true}) {
    for (const auto& [name, tensor] : is_buffer ? model.buffers() : model.parameters) {
      const auto [place, is_new] = places.try_emplace(memory_key(tensor), tensors.size());
      if (is_new) tensors.push_back({{}, tensor, disguised[identity(tensor)], is_buffer});
      tensors[place->second].names.push_back(name);
    }
  }
  return tensors;
}

NamedBytes hold_tensors(std::span<const LiveTensor> tensors, Snapshot& snapshot) {
  NamedBytes held;
  for (const LiveTensor& live : tensors) {
    const auto tensor = snapshot.hold(live.exact(), live.layout());
    for (const std::string& name : live.names) held.emplace_back(name, tensor);
  }
  return held;
}

bool Differences::compare(const std::string& name, const StoredTensor& stored,
                          const at::Tensor& tensor) {
  const bool converts =
      stored.type.bits >= 8 && (tensor.is_complex() || !stored.type.name.starts_with("complex"));
  if (converts && tensor.sizes() == stored.shape && !tensor.is_meta()) return true;
  misshapen.push_back(fmt::format("{} is {} in the file but {}{} here", name, stored.describe(),
                                  describe(tensor), tensor.is_meta() ? " on the meta device" : ""));
  return false;
}

void Differences::require_none(std::string_view subject, std::string_view remedy) const {
  const std::string lists = list_names("missing", keys.missing_keys) +
                            list_names("unexpected", keys.unexpected_keys) +
                            list_names("misshapen", misshapen);
  if (!lists.empty()) fail("{}{}{}{}", subject, lists, remedy.empty() ? "" : "\n", remedy);
}

WeightLoad::WeightLoad(std::vector<LiveTensor> tensors, const StoredTensors& stored,
                       Differences& differences) {
  std::set<const StoredTensor*> used;
  for (LiveTensor& live : tensors) {
    std::shared_ptr<const StoredTensor> source;
    for (const std::string& name : live.names) {
      const auto found = stored.find(name);
      if (found == stored.end() || found->second == source) continue;
      used.insert(found->second.get());
      if (!differences.compare(name, *found->second, live.tensor)) continue;
      if (source && checksum_of(*source) != checksum_of(*found->second)) {
        differences.misshapen.push_back(fmt::format(
            "{} is tied to {} here but has other values in the file", name, live.names[0]));
      }
      source = found->second;
    }
    if (std::ranges::none_of(live.names, [&](const auto& name) { return stored.contains(name); })) {
      differences.keys.missing_keys.push_back(live.names[0]);
    }
    if (source) pairs_.emplace_back(std::move(live), source);
  }
  for (const auto& [name, tensor] : stored) {
    if (!used.contains(tensor.get())) differences.keys.unexpected_keys.push_back(name);
  }
}

void WeightLoad::require_present(const StoredCheckpoint& checkpoint) const {
  for (const auto& [live, stored] : pairs_)
    checkpoint.require_elements(*stored, live.part(), live.order());
}

void WeightLoad::apply() const {
  const at::NoGradGuard no_grad;
  for (const auto& [live, stored] : pairs_) {
    const at::Tensor exact = live.exact();
    if (live.layout() != nullptr) {
      read_into(exact, *stored, live.part(), live.order());
    } else if (takes_raw_bytes(exact)) {
      read_into(flat_memory(exact, live.part()), *stored, live.part(), exact.strides().vec());
    } else {
      exact.copy_(read_tensor(*stored));
    }
    if (live.parameter != nullptr && live.parameter->master) live.parameter->master->publish();
    if (!live.tensor.is_inference()) bump_version(live.tensor);
  }
}

void WeightLoad::publish(DataParallel& engine) const {
  if (engine.sharding() == nullptr) return;
  std::vector<Parameter*> sharded;
  for (const auto& [live, stored] : pairs_) {
    if (live.layout() != nullptr) sharded.push_back(live.parameter);
  }
  engine.sharding()->publish(sharded, "loading weights");
}

}  // namespace accel::detail
