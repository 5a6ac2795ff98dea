#include "foreign/arrays.hpp"

#include <ATen/DLConvertor.h>
#include <ATen/Functions.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/safe_numerics.h>
#include <c10/util/strides.h>
#include <fmt/ranges.h>

#include <array>
#include <bit>

#include "base/report.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// In the order of `accel_type`, from `ACCEL_FLOAT32` on.
constexpr std::array array_dtypes{at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong,
                                  at::kInt,   at::kShort,  at::kChar, at::kByte,     at::kBool};

c10::Device device_of(const DLDevice& device, std::string_view name) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return at::kCPU;
  if (device.device_type != kDLCUDA && device.device_type != kDLCUDAManaged) {
    fail("{} is on the DLPack device type {}, but accel reads only host and CUDA memory", name,
         static_cast<int>(device.device_type));
  }
  return {at::kCUDA, static_cast<c10::DeviceIndex>(device.device_id)};
}

}  // namespace

HostArray::HostArray(const accel_array* array, std::string name) : name_(std::move(name)) {
  if (array == nullptr) fail("{} is NULL", name_);
  // C lets an enum hold any integer.
  const auto type = std::bit_cast<int>(array->type);
  if (type == ACCEL_DLPACK) {
    const auto* tensor = static_cast<const DLTensor*>(array->data);
    if (tensor == nullptr) fail("the DLTensor of {} is NULL", name_);
    char* data = static_cast<char*>(tensor->data);
    view(data == nullptr ? data : data + tensor->byte_offset,
         at::dtype(at::toScalarType(tensor->dtype)).device(device_of(tensor->device, name_)),
         tensor->ndim, tensor->shape, tensor->strides);
    return;
  }
  if (type < 1 || type > std::ssize(array_dtypes))
    fail("{} has no type that accel takes, such as ACCEL_FLOAT32 or ACCEL_INT64", name_);
  view(static_cast<char*>(array->data), at::dtype(array_dtypes.at(type - 1)), array->ndim,
       array->shape, array->strides);
}

void HostArray::view(char* data, const at::TensorOptions& options, int ndim, const int64_t* shape,
                     const int64_t* strides) {
  constexpr int most_dims = 64;
  if (ndim < 0 || ndim > most_dims)
    fail("{} has {} dims, but needs 0 to {}", name_, ndim, most_dims);
  if (ndim > 0 && shape == nullptr) fail("the shape of {} is NULL", name_);
  const at::IntArrayRef sizes(shape, ndim);
  uint64_t elements = 0;
  if (std::ranges::any_of(sizes, [](int64_t size) { return size < 0; }) ||
      c10::safe_multiplies_u64(sizes, &elements))
    fail("{} has the impossible shape [{}]", name_, fmt::join(sizes, ", "));
  if (elements == 0) {
    memory_ = at::empty(sizes, options);
    return;
  }
  if (data == nullptr) fail("the data of {} is NULL", name_);
  auto steps = strides == nullptr ? c10::contiguous_strides(sizes)
                                  : c10::DimVector(at::IntArrayRef(strides, ndim));
  for (int dim = 0; dim < ndim; ++dim) {
    if (steps[dim] >= 0) continue;
    data += (sizes[dim] - 1) * steps[dim] * static_cast<int64_t>(options.dtype().itemsize());
    steps[dim] = -steps[dim];
    reversed_.push_back(dim);
  }
  memory_ = at::from_blob(data, sizes, steps, options);
}

at::Tensor HostArray::read() const { return reversed_.empty() ? memory_ : memory_.flip(reversed_); }

void HostArray::require_room_for(const at::Tensor& values) const {
  if (values.sizes() != memory_.sizes() ||
      !at::canCast(values.scalar_type(), memory_.scalar_type()))
    fail("{} is {}, and cannot hold {}", name_, describe(memory_), describe(values));
}

void HostArray::write(const at::Tensor& values) const {
  require_room_for(values);
  memory_.copy_(reversed_.empty() ? values.detach() : values.detach().flip(reversed_));
  if (memory_.is_cpu()) return;
  const c10::impl::VirtualGuardImpl gpu(memory_.device().type());
  gpu.synchronizeStream(gpu.getStream(memory_.device()));
}

}  // namespace accel::detail
