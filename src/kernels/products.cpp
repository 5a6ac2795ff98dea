#include "kernels/products.hpp"

#include <ATen/Functions.h>
#include <ATen/Parallel.h>

#include "kernels/loops/matrices.hpp"
#include "torch_internals/cpu_loops.hpp"
#include "torch_internals/onednn.hpp"

namespace accel::detail {
namespace {

at::Tensor as_matrix(const at::Tensor& tensor) { return tensor.reshape({-1, tensor.size(-1)}); }

void multiply_by_own_loops(const at::Tensor& result, const at::Tensor& left,
                           const at::Tensor& right, const at::Tensor& bias) {
  const auto with_unit_stride = [](const at::Tensor& matrix) {
    return matrix.stride(0) == 1 || matrix.stride(1) == 1
               ? matrix
               : matrix.clone(at::MemoryFormat::Contiguous);
  };
  const auto view_of = [](const at::Tensor& matrix) -> MatrixView {
    return {.first = floats_of(matrix),
            .row_stride = matrix.stride(0),
            .column_stride = matrix.stride(1)};
  };
  const std::array held{with_unit_stride(left), with_unit_stride(right),
                        bias.defined() ? bias.contiguous() : bias};
  const MatrixProduct whole{.rows = left.size(0),
                            .inner = left.size(1),
                            .columns = right.size(1),
                            .left = view_of(held[0]),
                            .right = view_of(held[1]),
                            .bias = bias.defined() ? floats_of(held[2]) : nullptr,
                            .result = floats_in(result),
                            .result_stride = right.size(1)};
  // Each thread takes a range of the longer side. About 64 multiply-adds cost as much as one
  // element of a plain loop.
  const int64_t length = std::max(whole.rows, whole.columns);
  const int64_t cost = divide_up(std::min(whole.rows, whole.columns) * whole.inner, 64);
  for_each_range({.end = length * cost}, [&](Range work) {
    const Range own{.begin = work.begin / cost, .end = work.end / cost};
    if (own.size() == 0) return;
    (length == whole.rows ? whole.part(own, {.end = whole.columns})
                          : whole.part({.end = whole.rows}, own))
        .compute();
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
    multiply(as_matrix(result), as_matrix(inputs[0]), matrix,
             inputs.size() > 2 ? inputs[2] : at::Tensor());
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

// MKL, which is LibTorch's BLAS on x86, has its best code only for Intel's CPUs. On AMD's it lacks
// AVX-512, and with AVX2 it spends a tenth of its time on copies and on clearing the result.
ProductLibrary choose_library(int64_t rows, int64_t inner, int64_t columns) {
#ifdef __x86_64__
  static const bool blas_is_slow =
      __builtin_cpu_is("amd") && __builtin_cpu_supports("avx2") && at::hasMKL();
  const bool has_avx512 = __builtin_cpu_supports("avx512f");
#else
  constexpr bool blas_is_slow = false;
  constexpr bool has_avx512 = false;
#endif
  if (!blas_is_slow || std::min({rows, inner, columns}) < 16) return ProductLibrary::Blas;
  constexpr int64_t least_for_onednn = int64_t{1} << 21;
  if (has_avx512 && rows * inner * columns >= least_for_onednn && can_use_onednn())
    return ProductLibrary::OneDnn;
  // Each thread of accel's own loops reads one whole operand, so it needs a fair part of the other.
  constexpr int64_t least_per_thread = 64;
  return std::max(rows, columns) >= least_per_thread * at::get_num_threads() ? ProductLibrary::Own
                                                                             : ProductLibrary::Blas;
}

void multiply(ProductLibrary library, const at::Tensor& result, const at::Tensor& left,
              const at::Tensor& right, const at::Tensor& bias) {
  if (library == ProductLibrary::Own) return multiply_by_own_loops(result, left, right, bias);
  if (library == ProductLibrary::Blas) {
    if (bias.defined()) result.copy_(bias);
    result.addmm_(left, right, bias.defined() ? 1 : 0);
  } else if (at::Tensor place = result; bias.defined()) {
    at::add_out(place, multiply_by_onednn(left, right), bias);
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
