#include <accel/detail/source.hpp>

#include <ATen/Functions.h>

#include "base/report.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// `at::stack` makes a view of each sample, which takes longer than to copy a small one. The result
// is undefined unless all samples are plain, contiguous CPU tensors of one dtype.
at::Tensor copy_plain_samples(const std::vector<at::Tensor>& samples) {
  const at::Tensor& first = samples[0];
  if (!first.is_cpu() || first.layout() != at::kStrided || first.is_quantized()) return {};
  std::vector<int64_t> sizes{std::ssize(samples)};
  sizes.insert(sizes.end(), first.sizes().begin(), first.sizes().end());
  at::Tensor batch = at::empty(sizes, first.scalar_type());
  auto* row = static_cast<char*>(batch.data_ptr());
  for (const at::Tensor& sample : samples) {
    if (sample.key_set() != batch.key_set() || sample.dtype() != batch.dtype() ||
        !sample.is_contiguous() || sample.requires_grad()) {
      return {};
    }
    row = std::copy_n(static_cast<const char*>(sample.const_data_ptr()), sample.nbytes(), row);
  }
  return batch;
}

}  // namespace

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
  if (!first.defined()) return first;
  if (const at::Tensor batch = copy_plain_samples(samples); batch.defined()) return batch;
  return at::stack(samples);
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
