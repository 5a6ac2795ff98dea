#include "checkpoint/state/sparse_entries.hpp"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "checkpoint/state/values.hpp"
#include "parallel/data/sparse_buffers.hpp"

namespace accel::detail {
namespace {

struct SparseNaming {
  at::Layout layout;
  SparseParts::Layout stored_layout;
  std::string infix;
  std::vector<std::string> parts;
};

// The names are Python's.
std::array<SparseNaming, 5> sparse_namings() {
  using enum SparseParts::Layout;
  const std::vector<std::string> by_row{"crow_indices", "col_indices", "values"};
  const std::vector<std::string> by_column{"ccol_indices", "row_indices", "values"};
  return {{{at::kSparse, Coo, ".sparse_coo.", {"indices", "values"}},
           {at::kSparseCsr, Csr, ".sparse_csr.", by_row},
           {at::kSparseCsc, Csc, ".sparse_csc.", by_column},
           {at::kSparseBsr, Bsr, ".sparse_bsr.", by_row},
           {at::kSparseBsc, Bsc, ".sparse_bsc.", by_column}}};
}

std::shared_ptr<const StoredTensor> make_sparse(const std::string& name, const StoredTensor& size,
                                                SparseParts sparse) try {
  constexpr int64_t most_dims = 64;
  if (size.type.name != "int64" || size.shape.size() != 1 || size.elements > most_dims)
    throw Malformed("its size is {}", size.describe());
  const at::Tensor sizes = read_tensor(size);
  const Shape shape(sizes.const_data_ptr<int64_t>(),
                    sizes.const_data_ptr<int64_t>() + sizes.numel());
  return std::make_shared<StoredTensor>(shape, std::move(sparse));
} catch (const Malformed& error) {
  throw Damage(fmt::format("the sparse tensor {} is malformed: {}", printable(name), error.what()));
}

}  // namespace

NamedTensors split_sparse(const at::Tensor& sparse) {
  const auto namings = sparse_namings();
  const auto* naming = std::ranges::find(namings, sparse.layout(), &SparseNaming::layout);
  if (naming == namings.end()) fail("cannot store a {} tensor", c10::str(sparse.layout()));
  NamedTensors entries;
  for (const at::Tensor& part : parts_of_sparse(sparse))
    entries.emplace_back(naming->infix + naming->parts.at(entries.size()), part.contiguous());
  entries.emplace_back(naming->infix + "size", at::tensor(sparse.sizes(), at::kLong));
  return entries;
}

StoredTensors join_sparse(StoredTensors stored) {
  StoredTensors joined;
  // By the entry of its size, which tied names share.
  std::map<std::shared_ptr<const StoredTensor>, std::shared_ptr<const StoredTensor>> made;
  std::vector<std::string> used;
  for (const SparseNaming& naming : sparse_namings()) {
    const std::string suffix = naming.infix + "size";
    for (const auto& [entry, size] : stored) {
      if (!entry.ends_with(suffix)) continue;
      const std::string name = entry.substr(0, entry.size() - suffix.size());
      const std::string stem = name + naming.infix;
      SparseParts sparse{.layout = naming.stored_layout};
      for (const std::string& part : naming.parts) {
        const auto found = stored.find(stem + part);
        if (found != stored.end() && !found->second->sparse) sparse.parts.push_back(found->second);
      }
      if (sparse.parts.size() < naming.parts.size()) continue;
      if (!made.contains(size)) made[size] = make_sparse(name, *size, std::move(sparse));
      joined[name] = made[size];
      used.push_back(entry);
      for (const std::string& part : naming.parts) used.push_back(stem + part);
    }
  }
  for (const std::string& entry : used) stored.erase(entry);
  stored.merge(joined);
  return stored;
}

}  // namespace accel::detail
