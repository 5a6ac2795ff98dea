#include "kernels/products.hpp"

#include <ATen/Functions.h>

#include "torch_internals/cpu_loops.hpp"
#include "torch_internals/onednn.hpp"

namespace accel::detail {
namespace {

at::Tensor as_matrix(const at::Tensor& tensor) { return tensor.reshape({-1, tensor.size(-1)}); }

void fill_rows(const at::Tensor& matrix, const at::Tensor& vector) {
  const std::span row(vector.const_data_ptr<float>(), vector.numel());
  for_each_row(matrix.numel() / vector.numel(), vector.numel(),
               [row, first = matrix.mutable_data_ptr<float>()](int64_t index) {
                 std::ranges::copy(row, first + (index * std::ssize(row)));
               });
}

// The inputs are x, the weight and maybe a bias. The weight's gradient is laid out as it is given.
class ProductKernel final : public Kernel {
 public:
  explicit ProductKernel(bool transposes) : transposes_(transposes) {}

  [[nodiscard]] Tensors forward(const Tensors& inputs) const override {
    const at::Tensor matrix = transposes_ ? inputs[1].t() : inputs[1];
    at::DimVector shape(inputs[0].sizes());
    shape.back() = matrix.size(1);
    const at::Tensor result = at::empty(shape, at::kFloat);
    if (inputs.size() > 2) fill_rows(result, inputs[2].contiguous());
    multiply(as_matrix(result), as_matrix(inputs[0]), matrix,
             inputs.size() > 2 ? Write::Add : Write::Replace);
    return {result};
  }

  [[nodiscard]] Tensors backward(const KernelBackward& pass) const override {
    const at::Tensor gradient = as_matrix(pass.gradient);
    Tensors results(pass.inputs.size());
    if (pass.needs_gradient[0]) {
      results[0] = pass.allocate(0);
      multiply(as_matrix(results[0]), gradient, transposes_ ? pass.inputs[1] : pass.inputs[1].t());
    }
    if (pass.needs_gradient[1]) {
      const at::Tensor x = as_matrix(pass.inputs[0]);
      results[1] = pass.allocate(1);
      transposes_ ? multiply(results[1], gradient.t(), x) : multiply(results[1], x.t(), gradient);
    }
    if (results.size() > 2 && pass.needs_gradient[2]) results[2] = gradient.sum(0);
    return results;
  }

  [[nodiscard]] bool reads_in_backward(size_t input,
                                       const std::vector<bool>& needs_gradient) const override {
    return input < 2 && needs_gradient[1 - input];
  }
  [[nodiscard]] bool makes_rows() const override { return true; }

 private:
  bool transposes_;
};

std::optional<at::Tensor> run_product(Tensors inputs, bool transposes) {
  if (!inputs[2].defined()) inputs.pop_back();
  if (!std::ranges::all_of(inputs, suits_kernels) || inputs[0].dim() < 2 || inputs[1].dim() != 2 ||
      inputs[0].size(-1) != inputs[1].size(transposes ? 1 : 0))
    return std::nullopt;
  if (inputs.size() > 2 &&
      (inputs[2].dim() != 1 || inputs[2].size(0) != inputs[1].size(transposes ? 0 : 1)))
    return std::nullopt;
  return run_kernel(std::make_shared<ProductKernel>(transposes), inputs,
                    [transposes](const Tensors& given) {
                      return at::linear(given[0], transposes ? given[1] : given[1].t(),
                                        given.size() > 2 ? given[2] : at::Tensor());
                    });
}

class EmbeddingKernel final : public Kernel {
 public:
  explicit EmbeddingKernel(int64_t padding_index) : padding_index_(padding_index) {}

  [[nodiscard]] Tensors forward(const Tensors& inputs) const override {
    at::DimVector shape(inputs[1].sizes());
    shape.push_back(inputs[0].size(1));
    const at::Tensor result = at::empty(shape, at::kFloat);
    at::Tensor rows = as_matrix(result);
    at::index_select_out(rows, inputs[0], 0, inputs[1].flatten());
    return {result};
  }

  [[nodiscard]] Tensors backward(const KernelBackward& pass) const override {
    const at::Tensor indices = pass.inputs[1].flatten().to(at::kLong);
    at::Tensor rows = as_matrix(pass.gradient);
    if (padding_index_ >= 0) rows = rows.masked_fill(indices.eq(padding_index_).unsqueeze(1), 0);
    // A tied output layer has made a gradient for the whole table already.
    if (const at::Tensor pending = pass.find_pending(0); pending.defined()) {
      pending.index_add_(0, indices, rows);
      return {};
    }
    return {pass.allocate(0).zero_().index_add_(0, indices, rows)};
  }

  [[nodiscard]] bool reads_in_backward(size_t input,
                                       const std::vector<bool>& /*needs_gradient*/) const override {
    return input == 1;
  }
  [[nodiscard]] bool makes_rows() const override { return true; }

 private:
  int64_t padding_index_;
};

}  // namespace

// MKL, which is LibTorch's BLAS on x86, uses AVX-512 only on Intel's CPUs. Elsewhere the two are
// level, and a call of oneDNN costs more.
ProductLibrary choose_library(int64_t rows, int64_t inner, int64_t columns) {
#ifdef __x86_64__
  static const bool blas_is_slow =
      __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f") && at::hasMKL();
#else
  constexpr bool blas_is_slow = false;
#endif
  constexpr int64_t least_products = int64_t{1} << 21;
  const bool is_large =
      rows * inner * columns >= least_products && std::min({rows, inner, columns}) >= 16;
  return blas_is_slow && is_large && can_use_onednn() ? ProductLibrary::OneDnn
                                                      : ProductLibrary::Blas;
}

void multiply(const at::Tensor& result, const at::Tensor& left, const at::Tensor& right,
              Write write) {
  if (choose_library(left.size(0), left.size(1), right.size(1)) == ProductLibrary::Blas) {
    result.addmm_(left, right, write == Write::Add ? 1 : 0);
  } else if (write == Write::Add) {
    result.add_(multiply_by_onednn(left, right));
  } else {
    result.copy_(multiply_by_onednn(left, right));
  }
}

std::optional<at::Tensor> fast_linear(const at::Tensor& x, const at::Tensor& weight,
                                      const at::Tensor& bias) {
  return run_product({x, weight, bias}, /*transposes=*/true);
}

std::optional<at::Tensor> fast_product(const at::Tensor& x, const at::Tensor& matrix,
                                       const at::Tensor& bias) {
  if (!suits_kernels(x) || !suits_kernels(matrix) || x.dim() != 2 || matrix.dim() != 2)
    return std::nullopt;
  if (matrix.is_contiguous() || !matrix.t().is_contiguous())
    return run_product({x, matrix, bias}, /*transposes=*/false);
  // `nn::Linear` passes `weight.t()`.
  return run_product({x, matrix.t(), bias}, /*transposes=*/true);
}

std::optional<at::Tensor> fast_embedding(const at::Tensor& table, const at::Tensor& indices,
                                         int64_t padding_index) {
  const bool are_indices = indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt;
  if (!suits_kernels(table) || table.dim() != 2 || !are_indices || !indices.is_cpu() ||
      indices.is_nested() || indices.numel() == 0)
    return std::nullopt;
  return run_kernel(std::make_shared<EmbeddingKernel>(padding_index), {table, indices},
                    [padding_index](const Tensors& given) {
                      return at::embedding(given[0], given[1], padding_index);
                    });
}

}  // namespace accel::detail
