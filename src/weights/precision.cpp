#include "weights/precision.hpp"

#include <ATen/Functions.h>

#include <algorithm>
#include <unordered_map>

#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"
#include "weights/deferred_init.hpp"

namespace accel::detail {
namespace {

// The bytes of its storage that a tensor can reach.
Range extent(const at::Tensor& tensor) {
  int64_t last = tensor.storage_offset();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  return {.begin = tensor.storage_offset() * tensor.element_size(),
          .end = (last + 1) * tensor.element_size()};
}

std::unordered_set<std::string_view> paths_of_norms(const ModelTensors& model) {
  std::unordered_set<std::string_view> norms;
  for (const ModuleName& module : model.modules) {
    if (module.type.find("Norm") != std::string::npos) norms.insert(module.path);
  }
  return norms;
}

bool is_16_bit_leaf(const at::Tensor& tensor) {
  return tensor.is_floating_point() && tensor.element_size() == 2 && tensor.is_leaf() &&
         tensor.layout() == at::kStrided;
}

}  // namespace

std::optional<at::ScalarType> dtype_of(PrecisionType precision) {
  if (precision == PrecisionType::NO) return std::nullopt;
  return precision == PrecisionType::FP16 ? at::kHalf : at::kBFloat16;
}

void give_float32_masters(const ModelTensors& model) {
  const auto needs_master = [](const auto& entry) {
    return entry.second.requires_grad() && is_16_bit_leaf(entry.second);
  };
  if (std::ranges::none_of(model.parameters, needs_master)) return;
  const auto norms = paths_of_norms(model);
  const auto aliased = find_aliased(model);
  // Tensors over the same memory are converted as one, so that they stay tied.
  std::unordered_map<const void*, std::pair<at::Tensor, at::Tensor>> storages;
  const auto convert = [&](const at::Tensor& tensor) {
    if (aliased.contains(identity(tensor))) {
      auto& [former, wide] = storages[storage_identity(tensor)];
      if (!wide.defined()) {
        const auto elements = static_cast<int64_t>(tensor.storage().nbytes() / 2);
        former = untracked(tensor).as_strided({elements}, {1}, 0);
        wide = former.to(at::kFloat);
      }
      return wide.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    }
    std::optional<DeferredInitScope> stays_unallocated;
    if (guard_of(tensor)) stays_unallocated.emplace();
    return untracked(tensor).to(at::kFloat);
  };
  for (const auto& list : {model.parameters, model.buffers()}) {
    for (const auto& [name, tensor] : list) {
      if (!is_16_bit_leaf(tensor)) continue;
      if (!tensor.requires_grad() && !norms.contains(parent_path(name)) &&
          !aliased.contains(identity(tensor))) {
        continue;
      }
      replace_data(tensor, convert(tensor));
      if (tensor.grad().defined()) tensor.mutable_grad() = tensor.grad().to(at::kFloat);
    }
  }
}

void narrow_weights(const ModelTensors& model, at::ScalarType dtype) {
  auto narrowed = find_low_precision_weights(model);
  for (const auto& [name, weight] : model.parameters) {
    if (narrowed.erase(identity(weight)) == 0) continue;
    std::optional<DeferredInitScope> stays_unallocated;
    if (guard_of(weight)) stays_unallocated.emplace();
    weight.mutable_grad().reset();
    replace_data(weight, untracked(weight).to(dtype));
  }
}

std::unordered_set<void*> find_low_precision_weights(const ModelTensors& model) {
  const auto norms = paths_of_norms(model);
  auto kept = find_aliased(model);
  for (const auto& [name, weight] : model.parameters) {
    if (norms.contains(parent_path(name))) kept.insert(identity(weight));
  }
  std::unordered_set<void*> found;
  for (const auto& [name, weight] : model.parameters) {
    if (weight.scalar_type() == at::kFloat && weight.dim() >= 2 && !kept.contains(identity(weight)))
      found.insert(identity(weight));
  }
  return found;
}

std::unordered_set<void*> find_aliased(const ModelTensors& model) {
  std::unordered_map<const void*, std::vector<at::Tensor>> by_storage;
  std::unordered_set<void*> aliased;
  for (const auto& list : {model.parameters, model.buffers()}) {
    for (const auto& [name, tensor] : list) {
      if (!tensor.has_storage() || tensor.numel() == 0) continue;
      auto& others = by_storage[storage_identity(tensor)];
      const Range own = extent(tensor);
      for (const at::Tensor& other : others) {
        const Range theirs = extent(other);
        if (other.is_same(tensor) || own.end <= theirs.begin || theirs.end <= own.begin) continue;
        aliased.insert({identity(tensor), identity(other)});
      }
      others.push_back(tensor);
    }
  }
  return aliased;
}

}  // namespace accel::detail
