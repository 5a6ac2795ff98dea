// Usage: products ROWS INNER COLUMNS
// The GFLOP/s of a linear layer's three float32 products in each library, on one thread.
// `choose_library` in src/kernels/products.cpp follows from them.
#include "kernels/products.hpp"

#include <fmt/format.h>
#include <torch/torch.h>

#include "timing.hpp"

int main(int argc, char** argv) try {
  using accel::detail::ProductLibrary;
  if (argc != 4) throw std::invalid_argument("usage: products ROWS INNER COLUMNS");
  torch::set_num_threads(1);
  const int64_t rows = std::stol(argv[1]);
  const int64_t inner = std::stol(argv[2]);
  const int64_t columns = std::stol(argv[3]);
  const at::Tensor x = at::randn({rows, inner});
  const at::Tensor weight = at::randn({columns, inner});
  const at::Tensor gradient = at::randn({rows, columns});
  const std::array results{at::empty_like(gradient), at::empty_like(x), at::empty_like(weight)};
  const auto rate = [&](ProductLibrary library) {
    const double time = median_milliseconds(31, [&] {
      multiply(library, results[0], x, weight.t());
      multiply(library, results[1], gradient, weight);
      multiply(library, results[2], gradient.t(), x);
    });
    return 6e-6 * static_cast<double>(rows * inner * columns) / time;
  };
  fmt::print("blas={} onednn={} own={}\n", rate(ProductLibrary::Blas), rate(ProductLibrary::OneDnn),
             rate(ProductLibrary::Own));
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
