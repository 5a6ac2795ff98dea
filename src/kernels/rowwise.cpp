#include "kernels/rowwise.hpp"

#include <ATen/ExpandUtils.h>
#include <ATen/Functions.h>

#include "torch_internals/cpu_loops.hpp"

namespace accel::detail {
namespace {

// Gives each row's log-probability of its target as a column, and 0 for a row that is ignored.
class TargetKernel final : public Kernel {
 public:
  explicit TargetKernel(int64_t ignore_index) : ignore_index_(ignore_index) {}

  [[nodiscard]] Tensors forward(const Tensors& inputs) const override {
    const at::Tensor logits = inputs[0].contiguous();
    const int64_t classes = logits.size(1);
    const auto targets = inputs[1].accessor<const int64_t, 1>();
    const at::Tensor result = at::zeros({logits.size(0), 1}, at::kFloat);
    const at::Tensor terms = at::zeros({logits.size(0), 2}, at::kFloat);
    for_each_row(logits.size(0), classes, [&](int64_t row) {
      const int64_t target = targets[row];
      if (target == ignore_index_) return;
      TORCH_CHECK_INDEX(target >= 0 && target < classes, "Target ", target, " is out of bounds.");
      const float* own = floats_of(logits) + (row * classes);
      const auto [largest, log_sum] = softmax_terms(own, classes);
      floats_in(terms)[2 * row] = largest;
      floats_in(terms)[(2 * row) + 1] = log_sum;
      floats_in(result)[row] = own[target] - largest - log_sum;
    });
    return {result, terms};
  }

  [[nodiscard]] Tensors backward(const KernelBackward& pass) const override {
    const at::Tensor logits = pass.inputs[0].contiguous();
    const int64_t classes = logits.size(1);
    const auto targets = pass.inputs[1].accessor<const int64_t, 1>();
    const auto gradient = pass.gradient.accessor<const float, 2>();
    const auto terms = pass.notes[0].accessor<const float, 2>();
    const at::Tensor result = pass.allocate(0);
    for_each_row(logits.size(0), classes, [&](int64_t row) {
      float* own = floats_in(result) + (row * classes);
      if (targets[row] == ignore_index_) {
        std::fill_n(own, classes, 0);
        return;
      }
      scaled_softmax(floats_of(logits) + (row * classes),
                     {.largest = terms[row][0], .log_sum = terms[row][1]}, -gradient[row][0], own,
                     classes);
      own[targets[row]] += gradient[row][0];
    });
    return {result};
  }

 private:
  int64_t ignore_index_;
};

class NormKernel final : public Kernel {
 public:
  NormKernel(Norm norm, double eps)
      : centres_(norm == Norm::Layer), eps_(static_cast<float>(eps)) {}

  [[nodiscard]] Tensors forward(const Tensors& inputs) const override {
    const at::Tensor x = inputs[0].contiguous();
    const RowNorm norm = norm_with(inputs[1]);
    const float* bias = inputs.size() > 2 ? floats_of(inputs[2]) : nullptr;
    const at::Tensor result = at::empty(x.sizes(), at::kFloat);
    const at::Tensor moments = at::empty({x.numel() / norm.count, 2}, at::kFloat);
    for_each_row(
        moments.size(0), norm.count,
        [&, from = floats_of(x), to = floats_in(result), notes = floats_in(moments)](int64_t row) {
          const auto [mean, scale] =
              norm.forward(from + (row * norm.count), bias, eps_, to + (row * norm.count));
          notes[2 * row] = mean;
          notes[(2 * row) + 1] = scale;
        });
    return {result, moments};
  }

  // Each chunk of rows has sums of its own, so that the result does not depend on the threads.
  [[nodiscard]] Tensors backward(const KernelBackward& pass) const override {
    constexpr int64_t chunk_rows = 64;
    const at::Tensor x = pass.inputs[0].contiguous();
    const at::Tensor gradient = pass.gradient.contiguous();
    const RowNorm norm = norm_with(pass.inputs[1]);
    const auto moments = pass.notes[0].accessor<const float, 2>();
    const int64_t rows = moments.size(0);
    const at::Tensor result = at::empty(x.sizes(), at::kFloat);
    const at::Tensor sums =
        at::zeros({(rows + chunk_rows - 1) / chunk_rows, 2, norm.count}, at::kFloat);
    for_each_row(sums.size(0), chunk_rows * norm.count,
                 [&, from = floats_of(x), back = floats_of(gradient),
                  to = floats_in(result)](int64_t chunk) {
                   float* own_sums = floats_in(sums) + (chunk * 2 * norm.count);
                   for (int64_t row = chunk * chunk_rows;
                        row < std::min(rows, (chunk + 1) * chunk_rows); ++row) {
                     const int64_t first = row * norm.count;
                     norm.backward(from + first,
                                   {.mean = moments[row][0], .scale = moments[row][1]},
                                   back + first, to + first, own_sums);
                   }
                 });
    Tensors results{result};
    for (size_t input = 1; input < pass.inputs.size(); ++input)
      results.push_back(sums.select(1, static_cast<int64_t>(input) - 1).sum(0));
    return results;
  }

  [[nodiscard]] bool reads_in_backward(size_t input,
                                       const std::vector<bool>& /*needs_gradient*/) const override {
    return input < 2;
  }

 private:
  [[nodiscard]] RowNorm norm_with(const at::Tensor& weight) const {
    return {.count = weight.numel(), .weight = floats_of(weight), .centres = centres_};
  }

  bool centres_;
  float eps_;
};

class GeluKernel final : public Kernel {
 public:
  explicit GeluKernel(Gelu form) : form_(form) {}

  [[nodiscard]] Tensors forward(const Tensors& inputs) const override {
    const at::Tensor result = at::empty(inputs[0].sizes(), at::kFloat);
    for_each_range({.end = result.numel()}, [&](Range part) {
      gelu_forward(form_, floats_of(inputs[0]) + part.begin, floats_in(result) + part.begin,
                   part.size());
    });
    return {result};
  }

  [[nodiscard]] Tensors backward(const KernelBackward& pass) const override {
    const at::Tensor gradient = pass.gradient.contiguous();
    const at::Tensor result = at::empty(gradient.sizes(), at::kFloat);
    for_each_range({.end = result.numel()}, [&](Range part) {
      gelu_backward(form_, floats_of(pass.inputs[0]) + part.begin, floats_of(gradient) + part.begin,
                    floats_in(result) + part.begin, part.size());
    });
    return {result};
  }

 private:
  Gelu form_;
};

class GateKernel final : public Kernel {
 public:
  [[nodiscard]] Tensors forward(const Tensors& inputs) const override {
    const at::Tensor result = at::empty(inputs[0].sizes(), at::kFloat);
    for_each_range({.end = result.numel()}, [&](Range part) {
      gate_forward(floats_of(inputs[0]) + part.begin, floats_of(inputs[1]) + part.begin,
                   floats_in(result) + part.begin, part.size());
    });
    return {result};
  }

  [[nodiscard]] Tensors backward(const KernelBackward& pass) const override {
    const at::Tensor gradient = pass.gradient.contiguous();
    Tensors results{at::empty_like(gradient), at::empty_like(gradient)};
    for_each_range({.end = gradient.numel()}, [&](Range part) {
      gate_backward(floats_of(pass.inputs[0]) + part.begin, floats_of(pass.inputs[1]) + part.begin,
                    floats_of(gradient) + part.begin, floats_in(results[0]) + part.begin,
                    floats_in(results[1]) + part.begin, part.size());
    });
    return results;
  }
};

class RotaryKernel final : public Kernel {
 public:
  [[nodiscard]] Tensors forward(const Tensors& inputs) const override {
    return {apply(rotate_forward, inputs[0], inputs[1], inputs[2])};
  }
  [[nodiscard]] Tensors backward(const KernelBackward& pass) const override {
    return {apply(rotate_backward, pass.gradient, pass.inputs[1], pass.inputs[2])};
  }
  [[nodiscard]] bool reads_in_backward(size_t input,
                                       const std::vector<bool>& /*needs_gradient*/) const override {
    return input > 0;
  }

 private:
  static at::Tensor apply(decltype(rotate_forward) rotate, const at::Tensor& x,
                          const at::Tensor& cos, const at::Tensor& sin) {
    const auto in_rows = [&](const at::Tensor& tensor) {
      return (tensor.stride(-1) == 1 && tensor.stride(-2) != 0 ? tensor : tensor.contiguous())
          .expand(x.sizes());
    };
    const std::array held{in_rows(x), in_rows(cos), in_rows(sin)};
    const auto from = held[0].accessor<const float, 4>();
    const auto cosines = held[1].accessor<const float, 4>();
    const auto sines = held[2].accessor<const float, 4>();
    at::Tensor result = at::empty_like(held[0]);
    if (result.stride(-1) != 1) result = at::empty(x.sizes(), at::kFloat);
    auto to = result.accessor<float, 4>();
    const int64_t heads = x.size(1);
    for_each_row(x.size(0) * heads, x.size(2) * x.size(3), [&](int64_t index) {
      for (int64_t row = 0; row < to.size(2); ++row) {
        const auto row_in = [&](auto values) {
          return values[index / heads][index % heads][row].data();
        };
        rotate(row_in(from), row_in(cosines), row_in(sines), row_in(to), to.size(3) / 2);
      }
    });
    return result;
  }
};

}  // namespace

// LibTorch's `nll_loss` reduces the rows, and its node tells accel how many targets there were.
std::optional<at::Tensor> fast_cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                                             int64_t reduction, int64_t ignore_index) {
  if (!suits_kernels(logits) || logits.dim() != 2 || !targets.is_cpu() ||
      targets.scalar_type() != at::kLong || targets.dim() != 1 || targets.size(0) != logits.size(0))
    return std::nullopt;
  const at::Tensor column = run_kernel(
      std::make_shared<TargetKernel>(ignore_index), {logits, targets},
      [ignore_index](const Tensors& given) {
        return -at::cross_entropy_loss(given[0], given[1], {}, at::Reduction::None, ignore_index)
                    .unsqueeze(1);
      });
  return at::nll_loss(column, targets.eq(ignore_index).to(at::kLong), {}, reduction,
                      /*ignore_index=*/1);
}

std::optional<at::Tensor> fast_norm(Norm norm, const Tensors& inputs, double eps) {
  const auto fits = [&](const at::Tensor& vector) {
    return vector.dim() == 1 && vector.is_contiguous() && vector.size(0) == inputs[0].size(-1);
  };
  if (!std::ranges::all_of(inputs, suits_kernels) || inputs[0].dim() == 0 ||
      !std::all_of(inputs.begin() + 1, inputs.end(), fits) ||
      (norm == Norm::Rms && !inputs[0].is_contiguous()))
    return std::nullopt;
  return run_kernel(
      std::make_shared<NormKernel>(norm, eps), inputs, [norm, eps](const Tensors& given) {
        if (norm == Norm::Rms)
          return given[0] * (given[0].square().mean(-1, true) + eps).rsqrt() * given[1];
        return at::layer_norm(given[0], given[1].sizes(), given[1],
                              given.size() > 2 ? given[2] : at::Tensor(), eps);
      });
}

std::optional<at::Tensor> fast_gelu(const at::Tensor& x, Gelu form) {
  if (!suits_kernels(x) || !x.is_contiguous()) return std::nullopt;
  return run_kernel(std::make_shared<GeluKernel>(form), {x}, [form](const Tensors& given) {
    return at::gelu(given[0], form == Gelu::Exact ? "none" : "tanh");
  });
}

std::optional<at::Tensor> fast_gate(const at::Tensor& gate, const at::Tensor& up) {
  if (!suits_kernels(gate) || !suits_kernels(up) || gate.sizes() != up.sizes() ||
      !gate.is_contiguous() || !up.is_contiguous())
    return std::nullopt;
  return run_kernel(std::make_shared<GateKernel>(), {gate, up},
                    [](const Tensors& given) { return at::silu(given[0]) * given[1]; });
}

std::optional<at::Tensor> fast_rotary(const at::Tensor& x, const at::Tensor& cos,
                                      const at::Tensor& sin) {
  const auto fits = [&](const at::Tensor& table) {
    return suits_kernels(table) && !table.requires_grad() && table.dim() >= 2 &&
           table.size(-1) == x.size(3) && at::is_expandable_to(table.sizes(), x.sizes());
  };
  if (!suits_kernels(x) || x.dim() != 4 || x.size(3) % 2 != 0 || !fits(cos) || !fits(sin))
    return std::nullopt;
  return run_kernel(std::make_shared<RotaryKernel>(), {x, cos, sin}, [](const Tensors& given) {
    const auto halves = given[0].chunk(2, -1);
    return (given[0] * given[1]) + (at::cat({-halves[1], halves[0]}, -1) * given[2]);
  });
}

}  // namespace accel::detail
