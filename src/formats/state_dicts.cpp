#include "formats/state_dicts.hpp"

#include <fmt/ranges.h>

#include <array>

#include "base/text.hpp"
#include "formats/limits.hpp"

namespace accel::detail {
namespace {

// Where Lightning, timm, PyTorch's tutorials, DeepSpeed and many scripts keep the weights.
constexpr auto usual_entries = std::to_array<std::string_view>(
    {"state_dict", "model_state_dict", "model_state", "model", "module", "net"});

// Such as a quantized tensor, or one on the meta device.
bool is_unreadable_tensor(const Datum& datum) {
  if (datum.kind() != Datum::Kind::Other) return false;
  const std::string text = datum.describe();
  return text.find("torch._utils._rebuild_") != std::string::npos ||
         text.find("torch.Tensor") != std::string::npos;
}

std::string key_at(const Datum& container, size_t index) {
  if (container.kind() != Datum::Kind::Dict) return std::to_string(index);
  const Datum& key = container.keys()[index];
  if (key.kind() == Datum::Kind::Integer) return std::to_string(key.integer());
  return key.kind() == Datum::Kind::Text ? key.text() : std::to_string(index);
}

int64_t count_tensors(const Datum& datum) {
  if (!datum.is_container())
    return datum.kind() == Datum::Kind::Tensor || is_unreadable_tensor(datum) ? 1 : 0;
  int64_t count = 0;
  for (const Datum& item : datum.items()) count += count_tensors(item);
  return count;
}

bool is_optimizer_state(const Datum& datum) {
  if (datum.kind() == Datum::Kind::Dict) return datum.find("param_groups") != nullptr;
  return datum.is_container() && std::ranges::any_of(datum.items(), is_optimizer_state);
}

// Finds the state dict in what a training script saved. That may be `saved` itself.
const Datum* unwrap(const Datum& saved, const std::string& path) {
  if (!saved.is_container()) return &saved;
  std::vector<size_t> usual;
  std::vector<size_t> others;
  int64_t loose = 0;
  int64_t most = 0;
  for (size_t index = 0; index < saved.items().size(); ++index) {
    const Datum& item = saved.items()[index];
    const std::string key = key_at(saved, index);
    const int64_t count = is_extra_state(key) ? 0 : count_tensors(item);
    if (!item.is_container()) {
      loose += count;
    } else if (count > 0 && !is_optimizer_state(item)) {
      (std::ranges::count(usual_entries, key) > 0 ? usual : others).push_back(index);
      most = std::max(most, count);
    }
  }
  // Beside a state dict, a loose tensor is a loss or a generator's state.
  if (usual.empty() && most <= loose) return &saved;
  const auto& found = usual.empty() ? others : usual;
  const auto path_of = [&](size_t index) { return path + printable(key_at(saved, index)); };
  if (found.size() == 1) return unwrap(saved.items()[found[0]], path_of(found[0]) + '.');
  // The parts of one model, as in {"model": {"encoder": ..., "decoder": ...}}.
  if (!path.empty() && usual.empty()) return &saved;
  std::vector<std::string> names;
  for (const size_t index : std::span(found).first(std::min<size_t>(found.size(), 10)))
    names.push_back(path_of(index));
  throw Malformed(
      "it holds several state dicts: {}. Choose one with load_checkpoint_in_model's option `entry`",
      fmt::join(names, ", "));
}

struct TensorNamer {
  // Adds the tensors in a container, whose own dotted name is `name`.
  void add_items(const Datum& container) {
    const size_t length = name.size();
    for (size_t index = 0; index < container.items().size(); ++index) {
      const Datum& value = container.items()[index];
      name += key_at(container, index) + (value.is_container() ? "." : "");
      value.is_container() ? add_items(value) : add_value(value);
      name.resize(length);
    }
  }

  void add_value(const Datum& value) {
    if (count_tensors(value) == 0 || !name.starts_with(prefix)) return;
    name_bytes += std::ssize(name);
    if (name_bytes > file_limits::name_bytes) {
      throw Malformed("its tensors' names take more than the limit of {} bytes",
                      file_limits::name_bytes);
    }
    if (value.kind() == Datum::Kind::Tensor) {
      tensors[name.substr(prefix.size())] = value.stored();
    } else if (!is_extra_state(name)) {
      throw Malformed("its '{}' is {}. Save it as a plain tensor, which is not quantized",
                      printable(name), value.describe());
    }
  }

  std::string prefix;
  std::string name{};
  int64_t name_bytes = 0;
  StoredTensors tensors{};
};

}  // namespace

bool is_extra_state(std::string_view name) {
  return fmt::format(".{}.", name).find("._extra_state.") != std::string::npos;
}

StoredTensors find_state_dict(const Datum& saved, std::string_view entry) {
  if (saved.kind() == Datum::Kind::Tensor) return find_state_dict(Datum::list({saved}), entry);
  if (!saved.is_container()) {
    throw Malformed("it holds {}, not a state dict. Save the model's state_dict() instead",
                    saved.describe());
  }
  TensorNamer namer{.prefix = entry.empty() ? "" : fmt::format("{}.", entry)};
  namer.add_items(entry.empty() ? *unwrap(saved, "") : saved);
  if (entry.empty() && namer.tensors.empty() && !saved.items().empty()) {
    const auto object = std::ranges::find(saved.items(), Datum::Kind::Other, &Datum::kind);
    const size_t index = object == saved.items().end() ? 0 : object - saved.items().begin();
    throw Malformed("it is not a state dict, since it has no tensor. Its '{}' is {}",
                    printable(key_at(saved, index)), saved.items()[index].describe());
  }
  return std::move(namer.tensors);
}

StoredTensors tensors_below(const StoredTensors& tensors, std::string_view entry) {
  const std::string prefix = fmt::format("{}.", entry);
  StoredTensors below;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(prefix)) below[name.substr(prefix.size())] = tensor;
  }
  return below;
}

}  // namespace accel::detail
