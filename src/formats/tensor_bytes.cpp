#include "formats/tensor_bytes.hpp"

#include <fmt/ranges.h>

#include <array>
#include <numeric>

#include "formats/zip.hpp"

namespace accel::detail {
namespace {

constexpr auto element_types = std::to_array<ElementType>({
    {"float32", "F32", "FloatStorage", 32},
    {"float64", "F64", "DoubleStorage", 64},
    {"float16", "F16", "HalfStorage", 16},
    {"bfloat16", "BF16", "BFloat16Storage", 16},
    {"bool", "BOOL", "BoolStorage", 8},
    {"uint8", "U8", "ByteStorage", 8},
    {"int8", "I8", "CharStorage", 8},
    {"int16", "I16", "ShortStorage", 16},
    {"int32", "I32", "IntStorage", 32},
    {"int64", "I64", "LongStorage", 64},
    {"uint16", "U16", "", 16},
    {"uint32", "U32", "", 32},
    {"uint64", "U64", "", 64},
    {"complex32", "", "", 32},
    {"complex64", "C64", "ComplexFloatStorage", 64},
    {"complex128", "", "ComplexDoubleStorage", 128},
    {"float8_e5m2", "F8_E5M2", "", 8},
    {"float8_e4m3fn", "F8_E4M3", "", 8},
    {"float8_e5m2fnuz", "F8_E5M2FNUZ", "", 8},
    {"float8_e4m3fnuz", "F8_E4M3FNUZ", "", 8},
    {"float8_e8m0fnu", "F8_E8M0", "", 8},
    {"float4_e2m1fn_x2", "", "", 8},
    // LibTorch has no tensors of single values this small, so these can only be counted and copied.
    {"float4", "F4", "", 4},
    {"float6_e2m3", "F6_E2M3", "", 6},
    {"float6_e3m2", "F6_E3M2", "", 6},
});

int64_t multiply_add(int64_t left, int64_t right, int64_t addend = 0) {
  int64_t result = 0;
  if (left < 0 || right < 0 || __builtin_mul_overflow(left, right, &result) ||
      __builtin_add_overflow(result, addend, &result)) {
    throw Malformed("a tensor has an impossible size");
  }
  return result;
}

[[noreturn]] void throw_gap(const TensorBytes& tensor) {
  throw Damage(fmt::format("parts of a tensor, {}, are in no file", tensor.describe()));
}

}  // namespace

const ElementType* find_element_type(std::string_view ElementType::* field, std::string_view name) {
  const auto* found = std::ranges::find(element_types, name, field);
  return name.empty() || found == element_types.end() ? nullptr : found;
}

Shape row_major(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim-- > 1;) {
    strides[dim - 1] = multiply_add(strides[dim], std::max<int64_t>(shape[dim], 1));
  }
  return strides;
}

TensorBytes::TensorBytes(const ElementType& element_type, Shape sizes)
    : type(element_type), shape(std::move(sizes)) {
  constexpr size_t most_dims = 64;
  if (shape.size() > most_dims) throw Malformed("a tensor has {} dims", shape.size());
  for (const int64_t size : shape) elements = multiply_add(elements, size);
  const int64_t bits = multiply_add(elements, type.bits);
  if (bits % 8 != 0) throw Malformed("a tensor ends in the middle of a byte");
  bytes = bits / 8;
}

std::string TensorBytes::describe() const {
  return fmt::format("{}[{}]", type.name, fmt::join(shape, ", "));
}

StoredTensor::StoredTensor(const ElementType& element_type, Shape sizes, Shape strides)
    : TensorBytes(element_type, std::move(sizes)), strides_(std::move(strides)) {
  if (strides_.size() != shape.size()) throw Malformed("a tensor's strides do not fit its shape");
  if (elements == 0) return;
  span_ = 1;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    span_ = multiply_add(shape[dim] - 1, strides_[dim], span_);
  }
  multiply_add(span_, type.bits);
  if (type.bits % 8 != 0 && !has_strides(row_major(shape)))
    throw Malformed("a packed tensor is strided");
}

StoredTensor::StoredTensor(const Shape& sizes, SparseParts parts)
    : StoredTensor(parts.parts.back()->type, sizes, row_major(sizes)) {
  sparse = std::move(parts);
}

int64_t StoredTensor::file_bytes() const {
  int64_t most = sparse ? sparse->parts.back()->file_bytes() : 0;
  for (const auto& [begin, extent] : extents_) most = std::max(most, extent.file->size());
  return most;
}

void StoredTensor::add(Extent extent) {
  const Range own = extent.elements;
  const int64_t size = extent.deflated ? extent.deflated->size() : extent.file->size();
  if (own.begin < 0 || own.end < own.begin || own.end > span_ || extent.offset < 0 ||
      extent.offset > size || own.size() * type.bits / 8 > size - extent.offset) {
    throw Malformed("a tensor lies outside the file, which may have been cut short");
  }
  if (own.size() > 0) extents_.emplace(own.begin, std::move(extent));
}

bool StoredTensor::has_strides(const Shape& order) const {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] > 1 && strides_[dim] != order[dim]) return elements == 0;
  }
  return true;
}

// Extents may overlap, since each host's disk has its own copy of what is replicated.
bool StoredTensor::for_each_extent(Range wanted,
                                   const std::function<void(const Extent&)>& visit) const {
  for (const auto& [begin, extent] : extents_) {
    if (wanted.size() == 0 || begin > wanted.begin) break;
    if (extent.elements.end <= wanted.begin) continue;
    const Range taken{.begin = wanted.begin, .end = std::min(wanted.end, extent.elements.end)};
    const int64_t offset = extent.offset + ((taken.begin - begin) * type.bits / 8);
    if (visit) visit({extent.file, offset, taken, extent.deflated});
    wanted.begin = taken.end;
  }
  return wanted.size() == 0;
}

bool StoredTensor::has(Range wanted, const Shape& order) const {
  return sparse || for_each_extent(has_strides(order) ? wanted : Range{.end = span_}, nullptr);
}

void StoredTensor::read_memory(Range wanted, char* target) const {
  const bool is_whole = for_each_extent(wanted, [&](const Extent& extent) {
    const int64_t count = extent.elements.size() * type.bits / 8;
    const std::span memory(target, count);
    extent.deflated ? extent.deflated->read(extent.offset, memory)
                    : extent.file->read(extent.offset, memory);
    target += count;
  });
  if (!is_whole) throw_gap(*this);
}

void StoredTensor::read(Range wanted, const Shape& order, char* target) const {
  if (sparse) fail("cannot copy the sparse tensor {}. Load it into a model.", describe());
  if (has_strides(order)) return read_memory(wanted, target);
  const int64_t width = type.bits / 8;
  if (!has(wanted, order)) throw_gap(*this);
  std::string memory(span_ * width, '\0');
  read_memory({.end = span_}, memory.data());

  // An odometer over the dims, fastest first.
  std::vector<size_t> dims(shape.size());
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::sort(dims, {}, [&](size_t dim) { return order[dim]; });
  Shape index(shape.size());
  int64_t source = 0;
  for (const size_t dim : dims) {
    index[dim] = shape[dim] > 1 ? wanted.begin / order[dim] % shape[dim] : 0;
    source += index[dim] * strides_[dim];
  }
  for (int64_t left = wanted.size(); left > 0; --left, target += width) {
    std::memcpy(target, &memory[source * width], width);
    for (const size_t dim : dims) {
      if (++index[dim] < shape[dim]) {
        source += strides_[dim];
        break;
      }
      source -= (std::exchange(index[dim], 0) - 1) * strides_[dim];
    }
  }
}

void StoredTensor::stream(const Sink& sink) const {
  if (!sink) return;
  const Shape order = row_major(shape);
  // Reordering reads all its memory each time, but strides of 0 can make a tensor far larger.
  const int64_t piece = round_up(std::max<int64_t>(has_strides(order) ? 0 : span_, 1 << 16), 4);
  std::string buffer;
  for (int64_t begin = 0; begin < elements; begin += piece) {
    const Range range{.begin = begin, .end = begin + std::min(piece, elements - begin)};
    buffer.resize(range.size() * type.bits / 8);
    read(range, order, buffer.data());
    sink(buffer);
  }
}

}  // namespace accel::detail
