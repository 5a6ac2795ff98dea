#include "tracking/values.hpp"

#include <ATen/Functions.h>
#include <libdeflate.h>

#include <chrono>
#include <cmath>
#include <span>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/files.hpp"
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

Image checked(const std::string& name, const Image& image) {
  const at::Tensor& given = image.pixels;
  at::Tensor pixels = given.defined() && given.dim() == 2 ? given.unsqueeze(0) : given;
  if (!pixels.defined() || pixels.dim() != 3 || pixels.numel() == 0 || pixels.size(0) == 2 ||
      pixels.size(0) > 4 || (!pixels.is_floating_point() && pixels.scalar_type() != at::kByte)) {
    fail(
        "the image {} is {}, but must be [height, width] or [1, 3 or 4, height, width], of bytes "
        "or floating values",
        printable(name), describe(given));
  }
  pixels = pixels.detach();
  if (pixels.is_floating_point())
    pixels = pixels.to(at::kFloat).nan_to_num().clamp_(0, 1).mul_(255).round_();
  return {pixels.to(at::kCPU, at::kByte, false, /*copy=*/true)};
}

Histogram checked(const std::string& name, const Histogram& histogram) {
  if (!histogram.values.defined() || histogram.values.is_complex()) {
    fail("the histogram {} needs real values, but has {}", printable(name),
         describe(histogram.values));
  }
  const at::Tensor values = histogram.values.detach().to_dense().cpu();
  return {values.masked_select(values.isfinite())};
}

void append_big_endian(std::string& bytes, uint64_t number) {
  for (const unsigned shift : {24U, 16U, 8U, 0U}) bytes += static_cast<char>(number >> shift);
}

void append_png_chunk(std::string& file, const std::string& type, const std::string& data) {
  append_big_endian(file, data.size());
  file += type + data;
  append_big_endian(file, checksum(data, checksum(type)));
}

std::string deflated(std::span<const uint8_t> bytes) {
  const std::unique_ptr<libdeflate_compressor, void (*)(libdeflate_compressor*)> compressor(
      libdeflate_alloc_compressor(3), libdeflate_free_compressor);
  if (!compressor) throw std::bad_alloc();
  std::string packed(libdeflate_zlib_compress_bound(compressor.get(), bytes.size()), '\0');
  packed.resize(libdeflate_zlib_compress(compressor.get(), bytes.data(), bytes.size(),
                                         packed.data(), packed.size()));
  return packed;
}

}  // namespace

LogValues for_trackers(const LogValues& values) {
  const at::NoGradGuard no_grad;
  LogValues copies;
  for (const auto& [name, value] : values) {
    if (name.empty()) fail("a logged value needs a name");
    LogValue& copy = copies.emplace(as_utf8(name), value).first->second;
    if (const auto* text = value.get_if<std::string>()) copy = as_utf8(*text);
    if (const auto* image = value.get_if<Image>()) copy = checked(name, *image);
    if (const auto* histogram = value.get_if<Histogram>()) copy = checked(name, *histogram);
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

// FNV-1a.
std::string fingerprint_of(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325U;
  for (const char letter : text) hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001b3U;
  return fmt::format("{:016x}", hash);
}

std::string shortened_to(size_t bytes, std::string text, char joint) {
  if (text.size() <= bytes) return text;
  const std::string ending = joint + fingerprint_of(text);
  size_t kept = bytes - ending.size();
  while (kept > 0 && (static_cast<uint8_t>(text[kept]) & 0xc0U) == 0x80) --kept;
  return text.substr(0, kept) + ending;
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
  const auto convert = []<typename Number>(Number number) -> nlohmann::json {
    if constexpr (std::floating_point<Number>) {
      // By way of its shortest digits, so that 0.1F is 0.1.
      return std::isfinite(number)
                 ? nlohmann::json(
                       nlohmann::json::parse(fmt::format("{}", number)).template get<double>())
                 : as_json(number);
    } else {
      return number;
    }
  };
  return std::visit(convert, *exact);
}

std::string as_png(const Image& image) {
  const at::Tensor& pixels = image.pixels;
  std::string header;
  append_big_endian(header, pixels.size(2));
  append_big_endian(header, pixels.size(1));
  constexpr std::array<char, 5> color_types{0, 0, 4, 2, 6};
  header += {8, color_types.at(pixels.size(0)), 0, 0, 0};
  // Each row begins with its filter, and 0 is none.
  const at::Tensor rows =
      at::constant_pad_nd(pixels.permute({1, 2, 0}).flatten(1), {1, 0}).contiguous();
  std::string file = "\x89PNG\r\n\x1a\n";
  append_png_chunk(file, "IHDR", header);
  append_png_chunk(file, "IDAT", deflated({rows.const_data_ptr<uint8_t>(), rows.nbytes()}));
  append_png_chunk(file, "IEND", "");
  return file;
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
