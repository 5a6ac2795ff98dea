#include "torch_internals/cpu_loops.hpp"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/arange.h>

#include <cstring>
#include <span>

#include "torch_internals/tensors.hpp"

namespace accel::detail {

void for_each_range(Range elements, c10::function_ref<void(Range)> work) {
  constexpr int64_t granule = int64_t{1} << 16;
  const int64_t threads = std::min<int64_t>(at::get_num_threads(), elements.size() / granule);
  if (threads <= 1) return work(elements);
  // TensorIterator's loop is compiled into LibTorch, so it has the threads.
  const auto numbers = at::arange(threads, at::kLong);
  at::TensorIteratorConfig().add_const_input(numbers).build().for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t count) {
        for (const int64_t number : std::span(reinterpret_cast<const int64_t*>(data[0]), count)) {
          const Range part = even_part(elements.size(), threads, number, granule);
          work({.begin = elements.begin + part.begin, .end = elements.begin + part.end});
        }
      },
      /*grain_size=*/1);
}

void for_each_row(int64_t rows, int64_t row_elements, c10::function_ref<void(int64_t)> work) {
  for_each_range({.end = rows * row_elements}, [&](Range part) {
    for (int64_t row = part.begin / row_elements; row < part.end / row_elements; ++row) work(row);
  });
}

void copy_bytes(void* target, const void* source, int64_t bytes) {
  if (bytes == 0) return;
  for_each_range({.begin = 0, .end = bytes}, [&](Range part) {
    std::memcpy(static_cast<std::byte*>(target) + part.begin,
                static_cast<const std::byte*>(source) + part.begin, part.size());
  });
}

void copy_elements(const at::Tensor& target, const at::Tensor& source, Range elements) {
  if (elements.size() == 0) return;
  if (!target.is_cpu() || source.is_conj() || source.is_neg() || source._is_zerotensor()) {
    flat_memory(target, elements).copy_(flat_memory(source, elements));
    return;
  }
  const int64_t offset = elements.begin * target.element_size();
  copy_bytes(static_cast<std::byte*>(target.data_ptr()) + offset,
             static_cast<const std::byte*>(source.const_data_ptr()) + offset,
             elements.size() * target.element_size());
}

}  // namespace accel::detail
