// The calls of accel.f90 that take arrays. Fortran passes each as a descriptor of its type, shape
// and strides, so arrays of any rank and their sections arrive without a copy.
#include <accel/accel.h>

#include <ISO_Fortran_binding.h>

#include <array>
#include <cstddef>

namespace {

using Descriptor = const CFI_cdesc_t*;

accel_type type_of(Descriptor array) {
  if (array->type == CFI_type_float) return ACCEL_FLOAT32;
  if (array->type == CFI_type_double) return ACCEL_FLOAT64;
  if (array->type == CFI_type_int64_t) return ACCEL_INT64;
  if (array->type == CFI_type_int32_t) return ACCEL_INT32;
  if (array->type == CFI_type_int16_t) return ACCEL_INT16;
  if (array->type == CFI_type_int8_t) return ACCEL_INT8;
  return array->type == CFI_type_Bool ? ACCEL_BOOL : ACCEL_NO_TYPE;
}

// The arrays of one call. Fortran's first index runs fastest, so the dims are reversed.
class Arrays {
 public:
  /// An optional argument that is absent is null, and is left out.
  explicit Arrays(Descriptor first, Descriptor second = nullptr, Descriptor third = nullptr,
                  Descriptor fourth = nullptr) {
    for (const Descriptor array : {first, second, third, fourth}) {
      if (array != nullptr) add(array);
    }
  }

  [[nodiscard]] const accel_array* data() const { return arrays_.data(); }
  [[nodiscard]] int size() const { return size_; }

 private:
  void add(Descriptor array) {
    auto& shape = shapes_[size_];
    auto& strides = strides_[size_];
    const auto element = static_cast<std::ptrdiff_t>(array->elem_len);
    accel_type type = type_of(array);
    for (int dim = 0; dim < array->rank && type != ACCEL_NO_TYPE; ++dim) {
      const CFI_dim_t& bounds = array->dim[array->rank - 1 - dim];
      shape[dim] = bounds.extent;
      strides[dim] = bounds.sm / element;
      if (bounds.sm % element != 0) type = ACCEL_NO_TYPE;
    }
    arrays_[size_++] = {array->base_addr, type, array->rank, shape.data(), strides.data()};
  }

  static constexpr int most = 4;
  std::array<accel_array, most> arrays_{};
  std::array<std::array<int64_t, CFI_MAX_RANK>, most> shapes_{};
  std::array<std::array<int64_t, CFI_MAX_RANK>, most> strides_{};
  int size_ = 0;
};

// Fortran's `type(accel_trainer)`.
using Handle = accel_trainer* const*;

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage): accel.f90 declares them.
extern "C" {

int accel_fortran_train(Handle trainer, Descriptor input, Descriptor target, double* loss,
                        Descriptor input2, Descriptor input3, Descriptor input4) {
  const Arrays inputs(input, input2, input3, input4);
  return accel_trainer_train(*trainer, inputs.data(), inputs.size(), Arrays(target).data(), loss);
}

int accel_fortran_evaluate(Handle trainer, Descriptor input, Descriptor target, double* loss,
                           Descriptor input2, Descriptor input3, Descriptor input4) {
  const Arrays inputs(input, input2, input3, input4);
  return accel_trainer_evaluate(*trainer, inputs.data(), inputs.size(), Arrays(target).data(),
                                loss);
}

int accel_fortran_predict(Handle trainer, Descriptor input, Descriptor output, Descriptor input2,
                          Descriptor input3, Descriptor input4) {
  const Arrays inputs(input, input2, input3, input4);
  return accel_trainer_predict(*trainer, inputs.data(), inputs.size(), Arrays(output).data());
}

int accel_fortran_forward(Handle trainer, Descriptor input, Descriptor output, Descriptor input2,
                          Descriptor input3, Descriptor input4) {
  const Arrays inputs(input, input2, input3, input4);
  return accel_trainer_forward(*trainer, inputs.data(), inputs.size(), Arrays(output).data());
}

int accel_fortran_backward(Handle trainer, Descriptor gradient) {
  return accel_trainer_backward(*trainer, Arrays(gradient).data());
}

int accel_fortran_register(Descriptor array) {
  return accel_register_for_checkpointing(Arrays(array).data());
}
}
// NOLINTEND(misc-use-internal-linkage)
