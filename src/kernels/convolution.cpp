#include "kernels/convolution.hpp"

#include <ATen/Functions.h>

#include "kernels/products.hpp"
#include "torch_internals/cpu_loops.hpp"

namespace accel::detail {
namespace {

constexpr auto channels_last = at::MemoryFormat::ChannelsLast;

at::Tensor empty_images(at::IntArrayRef sizes) {
  return at::empty(sizes, at::kFloat, channels_last);
}

// A view with a row for each pixel.
at::Tensor pixel_rows(const at::Tensor& images) {
  return images.permute({0, 2, 3, 1}).view({-1, images.size(1)});
}

ImageShape shape_of_image(const at::Tensor& images) {
  return {.height = images.size(2), .width = images.size(3), .channels = images.size(1)};
}

// The inputs are x, the weight and maybe a bias.
class ConvolutionKernel : public Kernel {
 public:
  explicit ConvolutionKernel(const Unfolding& shape) : shape_(shape) {}

  [[nodiscard]] Tensors forward(const Tensors& inputs) const final {
    const at::Tensor result =
        empty_images({inputs[0].size(0), inputs[1].size(0), shape_.output[0], shape_.output[1]});
    convolve(inputs[0], inputs[1].contiguous(), result);
    if (inputs.size() > 2) pixel_rows(result).add_(inputs[2]);
    return {result};
  }

  [[nodiscard]] Tensors backward(const KernelBackward& pass) const final {
    const at::Tensor gradient = pass.gradient.contiguous(channels_last);
    Tensors results(pass.inputs.size());
    if (pass.needs_gradient[0]) results[0] = empty_images(pass.shapes[0]).zero_();
    if (pass.needs_gradient[1]) results[1] = pass.allocate(1);
    differentiate(pass.inputs[0],
                  pass.needs_gradient[0] ? pass.inputs[1].contiguous() : at::Tensor(), gradient,
                  results);
    if (results.size() > 2 && pass.needs_gradient[2]) results[2] = pixel_rows(gradient).sum(0);
    return results;
  }

  [[nodiscard]] bool reads_in_backward(size_t input,
                                       const std::vector<bool>& needs_gradient) const final {
    return input < 2 && needs_gradient[1 - input];
  }
  [[nodiscard]] bool makes_rows() const final { return true; }

 protected:
  [[nodiscard]] const Unfolding& shape() const { return shape_; }

 private:
  virtual void convolve(const at::Tensor& x, const at::Tensor& weight,
                        const at::Tensor& result) const = 0;
  /// Adds to `results[0]` and fills `results[1]`, where they are defined.
  virtual void differentiate(const at::Tensor& x, const at::Tensor& weight,
                             const at::Tensor& gradient, const Tensors& results) const = 0;

  Unfolding shape_;
};

class UnfoldedConvolution final : public ConvolutionKernel {
 public:
  using ConvolutionKernel::ConvolutionKernel;

 private:
  void convolve(const at::Tensor& x, const at::Tensor& weight,
                const at::Tensor& result) const override {
    multiply(pixel_rows(result), windows_of(x), weight.flatten(1).t());
  }

  void differentiate(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& gradient,
                     const Tensors& results) const override {
    if (results[1].defined())
      multiply(results[1].flatten(1), pixel_rows(gradient).t(), windows_of(x));
    if (!results[0].defined()) return;
    const at::Tensor windows = empty_windows(gradient.size(0));
    multiply(windows, pixel_rows(gradient), weight.flatten(1));
    for_each_row(gradient.size(0), per_image(), [&](int64_t image) {
      shape().fold(windows.const_data_ptr<float>() + (image * per_image()),
                   results[0].mutable_data_ptr<float>() + (image * shape().image.size()));
    });
  }

  [[nodiscard]] int64_t per_image() const { return shape().rows() * shape().columns(); }
  [[nodiscard]] at::Tensor empty_windows(int64_t images) const {
    return at::empty({images * shape().rows(), shape().columns()}, at::kFloat);
  }
  [[nodiscard]] at::Tensor windows_of(const at::Tensor& x) const {
    at::Tensor windows = empty_windows(x.size(0));
    for_each_row(x.size(0), per_image(), [&](int64_t image) {
      shape().unfold(x.const_data_ptr<float>() + (image * shape().image.size()),
                     windows.mutable_data_ptr<float>() + (image * per_image()));
    });
    return windows;
  }
};

// At each point, the output's matrix is the input's times the filters'. Backward transforms both
// again, since they are 2.25 and 4 times as large as what they are made from.
class WinogradConvolution final : public ConvolutionKernel {
 public:
  using ConvolutionKernel::ConvolutionKernel;

 private:
  using Side = winograd::Side;

  void convolve(const at::Tensor& x, const at::Tensor& weight,
                const at::Tensor& result) const override {
    collect(Side::Output, multiply_points(spread(Side::Input, x), spread_filters(weight).mT()),
            result);
  }

  void differentiate(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& gradient,
                     const Tensors& results) const override {
    const at::Tensor back = spread(Side::Output, gradient);
    if (results[0].defined())
      collect(Side::Input, multiply_points(back, spread_filters(weight)), results[0]);
    if (!results[1].defined()) return;
    const at::Tensor filters = multiply_points(back.mT(), spread(Side::Input, x));
    const int64_t channels = filters.size(2);
    for_each_row(filters.size(1), channels * winograd::points, [&](int64_t row) {
      winograd::collect_filters(filters.const_data_ptr<float>() + (row * channels),
                                filters.stride(0), channels,
                                results[1].mutable_data_ptr<float>() + (row * channels * 9));
    });
  }

  // The gap keeps the points from falling into the same sets of the cache.
  static at::Tensor empty_points(int64_t rows, int64_t columns) {
    return at::empty_strided({winograd::points, rows, columns},
                             {(rows * columns) + winograd::lanes, columns, 1}, at::kFloat);
  }

  static at::Tensor multiply_points(const at::Tensor& left, const at::Tensor& right) {
    at::Tensor result = empty_points(left.size(1), right.size(2));
    for (int64_t point = 0; point < winograd::points; ++point)
      multiply(result[point], left[point], right[point]);
    return result;
  }

  static at::Tensor spread(Side side, const at::Tensor& images) {
    const ImageShape image = shape_of_image(images);
    const int64_t tiles = winograd::count_tiles(image);
    at::Tensor values = empty_points(images.size(0) * tiles, image.channels);
    for_each_row(images.size(0), image.size(), [&](int64_t index) {
      winograd::spread(side, image, images.const_data_ptr<float>() + (index * image.size()),
                       values.mutable_data_ptr<float>() + (index * tiles * image.channels),
                       values.stride(0));
    });
    return values;
  }

  static void collect(Side side, const at::Tensor& values, const at::Tensor& images) {
    const ImageShape image = shape_of_image(images);
    for_each_row(images.size(0), image.size(), [&](int64_t index) {
      winograd::collect(
          side, image,
          values.const_data_ptr<float>() + (index * winograd::count_tiles(image) * image.channels),
          values.stride(0), images.mutable_data_ptr<float>() + (index * image.size()));
    });
  }

  static at::Tensor spread_filters(const at::Tensor& weight) {
    const int64_t channels = weight.size(1);
    at::Tensor values = empty_points(weight.size(0), channels);
    for_each_row(weight.size(0), channels * winograd::points, [&](int64_t row) {
      winograd::spread_filters(weight.const_data_ptr<float>() + (row * channels * 9), channels,
                               values.mutable_data_ptr<float>() + (row * channels),
                               values.stride(0));
    });
    return values;
  }
};

std::shared_ptr<const Kernel> choose_convolution(const Unfolding& shape, int64_t images,
                                                 int64_t filters) {
  using Pair = Unfolding::Pair;
  const auto is_wide = [](int64_t channels) {
    return channels >= 32 && channels % winograd::lanes == 0;
  };
  // With few tiles, transforming the filters costs more than the products save.
  constexpr int64_t least_tiles = 32;
  if (shape.filter == Pair{3, 3} && shape.stride == Pair{1, 1} && shape.padding == Pair{1, 1} &&
      is_wide(shape.image.channels) && is_wide(filters) &&
      images * winograd::count_tiles(shape.image) >= least_tiles)
    return std::make_shared<WinogradConvolution>(shape);
  // Unfolding pays while the windows stay in the cache, and each is multiplied by many filters.
  constexpr int64_t most_unfolded = int64_t{1} << 22;
  if (images * shape.rows() * shape.columns() <= most_unfolded && filters >= 64)
    return std::make_shared<UnfoldedConvolution>(shape);
  return nullptr;
}

}  // namespace

std::optional<at::Tensor> fast_convolution(const at::Tensor& x, const at::Tensor& weight,
                                           const at::Tensor& bias, Unfolding::Pair stride,
                                           Unfolding::Pair padding) {
  Tensors inputs{x, weight};
  if (bias.defined()) inputs.push_back(bias);
  if (!std::ranges::all_of(inputs, suits_kernels) || x.dim() != 4 || weight.dim() != 4 ||
      x.size(1) != weight.size(1) || x.suggest_memory_format() != channels_last ||
      !x.is_contiguous(channels_last) ||
      (bias.defined() && (bias.dim() != 1 || bias.size(0) != weight.size(0))))
    return std::nullopt;
  Unfolding shape{.image = shape_of_image(x),
                  .filter = {weight.size(2), weight.size(3)},
                  .stride = stride,
                  .padding = padding};
  for (const int side : {0, 1}) {
    const int64_t room = x.size(2 + side) + (2 * padding.at(side)) - shape.filter.at(side);
    if (room < 0 || stride.at(side) < 1 || padding.at(side) < 0) return std::nullopt;
    shape.output.at(side) = (room / stride.at(side)) + 1;
  }
  auto kernel = choose_convolution(shape, x.size(0), weight.size(0));
  if (!kernel) return std::nullopt;
  return run_kernel(std::move(kernel), inputs, [stride, padding](const Tensors& given) {
    return at::conv2d(given[0], given[1], given.size() > 2 ? given[2] : at::Tensor(), stride,
                      padding);
  });
}

}  // namespace accel::detail
