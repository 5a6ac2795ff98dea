#include <accel/detail/source.hpp>

#include <ATen/Functions.h>

#include "base/report.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {

void fail_to_collate(const char* reason) {
  fail("cannot stack samples that {}. Give the DataLoader a collate function.", reason);
}

at::Tensor stack_samples(const std::vector<at::Tensor>& samples) {
  const at::Tensor& first = samples.at(0);
  for (const at::Tensor& sample : samples) {
    if (sample.defined() == first.defined() && sample.sizes() == first.sizes()) continue;
    fail_to_collate(fmt::format("hold {} and {}", describe(first), describe(sample)).c_str());
  }
  // Datasets without labels leave the Example's target undefined.
  return first.defined() ? at::stack(samples) : first;
}

bool make_empty_tensor(at::Tensor& one, const at::Tensor& two) {
  if (!one.defined() || !two.defined()) return one.defined() == two.defined();
  if (one.dim() != two.dim()) return false;
  for (int64_t dim = 0; dim < one.dim(); ++dim) {
    const int64_t size = (2 * one.size(dim)) - two.size(dim);
    if (size < 0 || size > one.size(dim)) return false;
    if (size < one.size(dim)) one = one.narrow_copy(dim, 0, size);
  }
  return true;
}

size_t count_rows(const Leaves& leaves) {
  if (leaves.tensors.empty()) fail("the DataLoader's data holds no tensor");
  const at::Tensor& first = *leaves.tensors.front();
  for (const at::Tensor* tensor : leaves.tensors) {
    if (tensor->dim() > 0 && tensor->size(0) == first.size(0)) continue;
    fail("a DataLoader's tensors need one row per sample, but it was given {} and {}",
         describe(first), describe(*tensor));
  }
  return first.size(0);
}

void select_rows(const Leaves& leaves, std::span<const size_t> rows) {
  const auto indices = at::tensor(std::vector<int64_t>(rows.begin(), rows.end()));
  for (at::Tensor* tensor : leaves.tensors) {
    *tensor = tensor->index_select(0, indices.to(tensor->device()));
  }
}

}  // namespace accel::detail
