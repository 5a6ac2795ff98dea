#include "tracking/values.hpp"

#include <ATen/Functions.h>
#include <png.h>

#include <array>
#include <chrono>
#include <cmath>
#include <span>

#include "base/fingerprint.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "torch_internals/tensors.hpp"

namespace accel {

LogValue::LogValue(const at::Tensor& number) {
  if (!number.defined() || number.numel() != 1) {
    detail::fail(
        "log() takes a tensor with one element as a number, but was given {}. Reduce it, or wrap "
        "it in accel::Histogram or accel::Image.",
        detail::describe(number));
  }
  if (number.scalar_type() == at::kBool) {
    *this = number.item<bool>();
  } else if (at::isIntegralType(number.scalar_type(), /*includeBool=*/false) &&
             number.is_signed()) {
    *this = number.item<int64_t>();
  } else {
    *this = number.item<double>();
  }
}

namespace detail {
namespace {

Image checked_copy(const std::string& name, const Image& image) {
  const at::Tensor& given = image.pixels;
  at::Tensor pixels = given.defined() && given.dim() == 2 ? given.unsqueeze(0) : given;
  if (!pixels.defined() || pixels.dim() != 3 || pixels.numel() == 0 || pixels.size(0) == 2 ||
      pixels.size(0) > 4 || (!pixels.is_floating_point() && pixels.scalar_type() != at::kByte)) {
    fail(
        "the image {} is {}, but must be [height, width] or [1, 3 or 4, height, width], of bytes "
        "or floating values",
        printable(name), describe(given));
  }
  if (std::max(pixels.size(1), pixels.size(2)) > PNG_USER_WIDTH_MAX)
    fail("the image {} is {}: the limit is {} pixels a side", printable(name), describe(given),
         PNG_USER_WIDTH_MAX);
  pixels = pixels.detach();
  if (pixels.is_floating_point())
    pixels = pixels.to(at::kFloat).nan_to_num().clamp_(0, 1).mul_(255).round_();
  return {pixels.to(at::kCPU, at::kByte, false, /*copy=*/true)};
}

Histogram checked_copy(const std::string& name, const Histogram& histogram) {
  if (!histogram.values.defined() || histogram.values.is_complex()) {
    fail("the histogram {} needs real values, but has {}", printable(name),
         describe(histogram.values));
  }
  const at::Tensor values = histogram.values.detach().to_dense().cpu();
  return {values.masked_select(values.isfinite())};
}

}  // namespace

LogValues copy_for_trackers(const LogValues& values) {
  const at::NoGradGuard no_grad;
  LogValues copies;
  for (const auto& [name, value] : values) {
    if (name.empty()) fail("a logged value needs a name");
    LogValue& copy = copies.emplace(as_utf8(name), value).first->second;
    if (const auto* text = value.get_if<std::string>()) copy = as_utf8(*text);
    if (const auto* image = value.get_if<Image>()) copy = checked_copy(name, *image);
    if (const auto* histogram = value.get_if<Histogram>()) copy = checked_copy(name, *histogram);
  }
  return copies;
}

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string as_utf8(std::string_view text) {
  using nlohmann::json;
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; }))
    return std::string(text);
  return json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace));
}

std::string hex_hash(std::string_view text) {
  return fmt::format("{:016x}", static_cast<uint64_t>(text_fingerprint(text)));
}

std::string cut_to(size_t bytes, const std::string& text) {
  while (bytes > 0 && bytes < text.size() && (static_cast<uint8_t>(text[bytes]) & 0xc0U) == 0x80)
    --bytes;
  return text.substr(0, bytes);
}

std::string shortened_to(size_t bytes, std::string text, char joint) {
  if (text.size() <= bytes) return text;
  const std::string ending = joint + hex_hash(text);
  return cut_to(bytes - ending.size(), text) + ending;
}

std::string as_file_name(std::string_view name) {
  std::string safe;
  for (const char letter : name) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool is_plain = std::isalnum(byte) != 0 || byte >= 0x80 || letter == '_' ||
                          letter == '-' || (!safe.empty() && (letter == '.' || letter == ' '));
    safe += is_plain ? std::string(1, letter) : fmt::format("={:02X}", byte);
  }
  constexpr size_t longest_file_name = 255;
  return shortened_to(longest_file_name, std::move(safe), '~');
}

nlohmann::json as_json(double number) {
  if (std::isnan(number)) return "NaN";
  if (std::isinf(number)) return number > 0 ? "Infinity" : "-Infinity";
  if (number == std::trunc(number) && std::abs(number) < 1e15) return static_cast<int64_t>(number);
  return number;
}

nlohmann::json hyperparameter_json(const LogValue& value) {
  const auto& exact = value.exact();
  if (!exact) return *value.get_if<std::string>();
  const double number = *value.get_if<double>();
  if (!std::isfinite(number)) return as_json(number);
  // By way of its shortest digits, so that 0.1F is 0.1.
  if (const auto* single = std::get_if<float>(&*exact))
    return nlohmann::json::parse(fmt::format("{}", *single)).get<double>();
  return std::visit([](auto given) { return nlohmann::json(given); }, *exact);
}

std::string python_text(const nlohmann::json& value) {
  if (value.is_string()) return value;
  if (value.is_boolean()) return value.get<bool>() ? "True" : "False";
  return value.is_null() ? "None" : value.dump();
}

std::string as_png(const Image& image) {
  const at::Tensor pixels = image.pixels.permute({1, 2, 0}).contiguous();
  constexpr std::array<png_uint_32, 4> formats{PNG_FORMAT_GRAY, PNG_FORMAT_GA, PNG_FORMAT_RGB,
                                               PNG_FORMAT_RGBA};
  png_image png{};
  png.version = PNG_IMAGE_VERSION;
  png.height = pixels.size(0);
  png.width = pixels.size(1);
  png.format = formats.at(pixels.size(2) - 1);
  png.flags = PNG_IMAGE_FLAG_FAST;
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(png);
  std::string file(size, '\0');
  if (png_image_write_to_memory(&png, file.data(), &size, 0, pixels.const_data_ptr(), 0, nullptr) ==
      0)
    fail("cannot encode an image as PNG: {}", std::data(png.message));
  return file.substr(0, size);
}

Bins::Bins(const Histogram& histogram) : count(static_cast<double>(histogram.values.numel())) {
  if (count == 0) return;
  // A plain loop, since LibTorch would take training's cores for a large tensor.
  const at::Tensor wide = histogram.values.to(at::kDouble).contiguous();
  const std::span values(wide.const_data_ptr<double>(), wide.numel());
  min = std::ranges::min(values);
  max = std::ranges::max(values);
  // Halves, because the width of a finite range can overflow.
  const double half_width = (max / 2) - (min / 2);
  counts.resize(half_width > 0 ? 30 : 1);
  const auto bins = static_cast<double>(counts.size());
  for (const double value : values) {
    sum += value;
    sum_of_squares += value * value;
    const double place = half_width > 0 ? ((value / 2) - (min / 2)) / half_width * bins : 0;
    ++counts[std::min(static_cast<size_t>(place), counts.size() - 1)];
  }
  for (size_t bin = 1; bin <= counts.size(); ++bin)
    upper_edges.push_back(std::lerp(min, max, static_cast<double>(bin) / bins));
}

}  // namespace detail
}  // namespace accel
