#include "parallel/master_weight.hpp"

#include <ATen/Functions.h>

#include <algorithm>
#include <unordered_map>

#include "base/report.hpp"
#include "torch_internals/tensors.hpp"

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

}  // namespace

std::optional<at::ScalarType> dtype_of(PrecisionType precision) {
  if (precision == PrecisionType::NO) return std::nullopt;
  return precision == PrecisionType::FP16 ? at::kHalf : at::kBFloat16;
}

MasterWeight::MasterWeight(at::Tensor weight, at::ScalarType dtype)
    : weight_(std::move(weight)), master_(untracked(weight_)) {
  replace_data(weight_, master_.to(dtype), at::kFloat);
  master_.requires_grad_(weight_.requires_grad());
}

MasterWeight::~MasterWeight() {
  try {
    replace_data(weight_, untracked(current()), at::kFloat);
  } catch (const std::exception& error) {
    warn(fmt::format("a weight stays in low precision: {}", error.what()));
  }
}

const at::Tensor& MasterWeight::current() {
  if (weight_.sizes() != master_.sizes()) {
    fail("a weight was {} when it was prepared and is now {}. Resize a model before prepare().",
         describe(master_), describe(weight_));
  }
  take_changes(untracked(master_), untracked(weight_));
  return master_;
}

void MasterWeight::publish() {
  untracked(weight_).copy_(untracked(master_));
  bump_version(weight_);
}

void MasterWeight::overwrite(const at::Tensor& values) const { untracked(master_).copy_(values); }

void take_changes(const at::Tensor& master, const at::Tensor& rounded) {
  const auto expected = master.to(rounded.dtype());
  const auto actual = rounded.to(master.device());
  if (master.is_cpu() && expected.equal(actual)) return;
  master.copy_(at::where(expected == actual, master, actual));
}

std::unordered_set<void*> find_lowerable(const ModelTensors& model) {
  std::unordered_set<std::string_view> norms;
  for (const ModuleName& module : model.modules) {
    if (module.type.find("Norm") != std::string::npos) norms.insert(module.path);
  }
  auto kept = find_aliased(model);
  for (const auto& [name, weight] : model.parameters) {
    if (norms.contains(parent_path(name))) kept.insert(identity(weight));
  }
  std::unordered_set<void*> lowerable;
  for (const auto& [name, weight] : model.parameters) {
    if (weight.scalar_type() == at::kFloat && weight.dim() >= 2 && !kept.contains(identity(weight)))
      lowerable.insert(identity(weight));
  }
  return lowerable;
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
