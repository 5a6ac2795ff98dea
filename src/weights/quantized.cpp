#include "weights/quantized.hpp"

#include <ATen/Functions.h>

#include <mutex>

#include "base/report.hpp"
#include "torch_internals/interception.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// NormalFloat4, from "QLoRA" (Dettmers et al., 2023): quantiles of the normal distribution.
constexpr std::array nf4_levels{-1.0F,
                                -0.6961928009986877F,
                                -0.5250730514526367F,
                                -0.39491748809814453F,
                                -0.28444138169288635F,
                                -0.18477343022823334F,
                                -0.09105003625154495F,
                                0.0F,
                                0.07958029955625534F,
                                0.16093020141124725F,
                                0.24611230194568634F,
                                0.33791524171829224F,
                                0.44070982933044434F,
                                0.5626170039176941F,
                                0.7229568362236023F,
                                1.0F};
constexpr int64_t nf4_block = 64;
constexpr double int8_most = 127;

// A vector as rows of this width, with zeros at its end.
at::Tensor in_rows(const at::Tensor& values, int64_t width) {
  const int64_t missing = round_up(values.numel(), width) - values.numel();
  return (missing > 0 ? at::constant_pad_nd(values, {0, missing}) : values).view({-1, width});
}

// An outputs x inputs matrix, in blocks along its rows. An element is a level from -1 to 1, times
// its block's largest magnitude. Encoding what was decoded changes nothing.
struct Codes {
  void encode(const at::Tensor& whole) {
    const at::Tensor matrix = turned(untracked(whole).to(device, at::kFloat));
    inputs = matrix.size(1);
    const at::Tensor blocks = in_rows(matrix.reshape(-1), block());
    scales = blocks.abs().amax(1);
    const at::Tensor scaled = blocks * (1 / scales.clamp_min(1e-38)).unsqueeze(1);
    const at::Tensor levels = at::tensor(at::ArrayRef(nf4_levels)).to(device);
    at::Tensor codes =
        kind == Quantization::NF4
            ? at::bucketize(scaled, (levels.slice(0, 0, -1) + levels.slice(0, 1)) / 2,
                            /*out_int32=*/true)
                  .to(at::kByte)
            : (scaled * int8_most).round_().to(at::kChar);
    codes = codes.view(-1).narrow(0, 0, matrix.numel()).view(matrix.sizes());
    for (int64_t dim = 0; dim < 2; ++dim) {
      if (kept.at(dim).defined()) codes = codes.index_select(dim, kept.at(dim));
    }
    sizes = codes.sizes().vec();
    if (kind == Quantization::INT8) return static_cast<void>(packed = codes.view(-1));
    const auto pairs = in_rows(codes.view(-1), 2).unbind(1);
    packed = pairs[0] * 16 + pairs[1];
    // One look-up gives both levels of a byte.
    level_pairs = at::cartesian_prod({levels, levels}).view(at::kLong).view(-1);
  }

  [[nodiscard]] at::Tensor decode() const {
    const int64_t count = sizes[0] * sizes[1];
    at::Tensor levels =
        kind == Quantization::NF4
            ? level_pairs.index_select(0, packed.to(at::kInt)).view(at::kFloat).narrow(0, 0, count)
            : packed.to(at::kFloat).div_(int8_most);
    if (!kept[0].defined() && !kept[1].defined()) {
      levels = in_rows(levels, block()).mul_(scales.unsqueeze(1)).view(-1).narrow(0, 0, count);
      return turned(levels.view(sizes));
    }
    const auto places = [&](int64_t dim) {
      return kept.at(dim).defined() ? kept.at(dim)
                                    : at::arange(sizes[dim], at::dtype(at::kLong).device(device));
    };
    const at::Tensor blocks = (places(0).unsqueeze(1) * inputs + places(1)).floor_divide_(block());
    return turned(levels.mul_(scales.index_select(0, blocks.view(-1))).view(sizes));
  }

  [[nodiscard]] int64_t block() const { return kind == Quantization::NF4 ? nf4_block : inputs; }
  [[nodiscard]] at::Tensor turned(const at::Tensor& matrix) const {
    return is_transposed ? matrix.t() : matrix;
  }

  Quantization kind;
  bool is_transposed;
  c10::Device device;
  /// The rows and the columns of this rank's slice. Undefined if it has all.
  std::array<at::Tensor, 2> kept{};
  int64_t inputs = 0;
  std::vector<int64_t> sizes{};
  at::Tensor packed{}, scales{}, level_pairs{};
};

class QuantizedStorage final : public StorageGuard {
 public:
  static at::Tensor make(std::shared_ptr<Codes> codes, at::IntArrayRef sizes,
                         at::IntArrayRef strides, at::ScalarType dtype) {
    const auto options = at::dtype(dtype).device(codes->device);
    return std::make_shared<QuantizedStorage>(std::move(codes), strides, dtype)
        ->make_tensor(sizes, strides, options);
  }

  QuantizedStorage(std::shared_ptr<Codes> own, at::IntArrayRef strides, at::ScalarType dtype)
      : StorageGuard(
            "quantize_frozen stores this weight in few bits. Use clone(), get_state_dict() or "
            "save_model() for its values."),
        codes(std::move(own)),
        strides_(strides.vec()),
        dtype_(dtype) {}

  void open(bool /*writes*/) override {
    const std::scoped_lock lock(mutex_);
    if (users_ == 0) point_at((values_ = decoded()).data_ptr());
    ++users_;
  }
  void keep_writes() override {
    if (codes->kept[0].defined() || codes->kept[1].defined())
      fail("a weight that is quantised and cut can be changed only inside summon_full_params()");
    const WithoutInterceptors unseen;
    codes->encode(values_);
  }
  void close(bool /*may_have_written*/) noexcept override {
    const std::scoped_lock lock(mutex_);
    if (--users_ > 0) return;
    point_at(nullptr);
    values_.reset();
  }
  void make_plain(const at::Tensor& leaf) override { replace_data(leaf, decoded()); }

  std::shared_ptr<Codes> codes;

 private:
  [[nodiscard]] at::Tensor decoded() const {
    const WithoutInterceptors unseen;
    at::Tensor values = codes->decode();
    if (values.strides() == strides_ && values.scalar_type() == dtype_) return values;
    return at::empty_strided(values.sizes(), strides_, values.options().dtype(dtype_))
        .copy_(values);
  }

  std::vector<int64_t> strides_;
  at::ScalarType dtype_;
  std::mutex mutex_;
  int users_ = 0;
  at::Tensor values_;
};

std::shared_ptr<Codes> codes_of(const at::Tensor& weight) {
  const auto storage = std::dynamic_pointer_cast<QuantizedStorage>(guard_of(weight));
  if (!storage)
    fail("a weight that quantize_frozen had stored was given other data by set_data() or to()");
  return storage->codes;
}

}  // namespace

void quantize(const at::Tensor& weight, Quantization kind, bool is_transposed) {
  auto codes = std::make_shared<Codes>(
      Codes{.kind = kind, .is_transposed = is_transposed, .device = weight.device()});
  codes->encode(weight);
  replace_data(weight, QuantizedStorage::make(std::move(codes), weight.sizes(), {weight.size(1), 1},
                                              weight.scalar_type()));
}

void keep_quantized_slice(const at::Tensor& weight, const Layout& layout) {
  if (!layout.cut) return;
  const Cut& cut = *layout.cut;
  const auto codes = std::make_shared<Codes>(*codes_of(weight));
  const at::Tensor whole = codes->decode();
  const auto all = at::arange(layout.sizes[cut.dim], at::dtype(at::kLong).device(codes->device));
  codes->kept.at(codes->is_transposed ? 1 - cut.dim : cut.dim) =
      own_sections(all, 0, cut.parts, layout.mesh);
  codes->encode(whole);
  replace_data(weight,
               QuantizedStorage::make(codes, layout.slice_sizes(), layout.strides, layout.dtype));
}

void assign_quantized(const at::Tensor& weight, const at::Tensor& whole) {
  codes_of(weight)->encode(whole);
}

at::Tensor quantized_as(const at::Tensor& weight, at::ScalarType dtype) {
  return QuantizedStorage::make(codes_of(weight), weight.sizes(), weight.strides(), dtype);
}

int64_t quantized_bytes(const at::Tensor& weight) {
  const auto codes = codes_of(weight);
  return static_cast<int64_t>(codes->packed.storage().nbytes() + codes->scales.nbytes());
}

}  // namespace accel::detail
