// The default way to turn samples into a batch.
#pragma once

#include <accel/detail/leaves.hpp>
#include <accel/detail/traits.hpp>

#include <ATen/ops/from_blob.h>

#include <map>
#include <memory>
#include <vector>

namespace accel::detail {

/// Stacks on a new dim 0. Throws, with the remedy, if shapes differ.
at::Tensor stack_samples(const std::vector<at::Tensor>& samples);
[[noreturn]] void fail_to_collate(const char* reason);

/// Tensors and numbers become one tensor with a row per sample. Examples, tuples, maps and vectors
/// of tensors keep their form, with each part collated. Anything else becomes a vector.
struct DefaultCollate {
  template <typename T>
  auto operator()(std::vector<T> samples) const {  // NOLINT(*-value-param): some branches move.
    if constexpr (TensorType<T>) {
      return stack_samples(samples);
    } else if constexpr (std::is_arithmetic_v<T>) {
      return numbers(samples);
    } else if constexpr (ExampleType<T>) {
      auto data = column(samples, [](T& sample) -> auto& { return sample.data; });
      if constexpr (std::is_void_v<typename T::TargetType>) {
        return torch::data::Example<decltype(data), void>(std::move(data));
      } else {
        auto target = column(samples, [](T& sample) -> auto& { return sample.target; });
        return torch::data::Example<decltype(data), decltype(target)>(std::move(data),
                                                                      std::move(target));
      }
    } else if constexpr (TupleType<T>) {
      return tuples(samples, std::make_index_sequence<std::tuple_size_v<T>>());
    } else if constexpr (MapType<T>) {
      return maps(samples);
    } else if constexpr (VectorType<T> && holds_tensors<T>()) {
      return vectors(samples);
    } else {
      return samples;
    }
  }

 private:
  template <typename T>
  using Collated = std::invoke_result_t<DefaultCollate, std::vector<T>>;

  template <typename T, typename Select>
  auto column(std::vector<T>& samples, Select select) const {
    std::vector<std::remove_cvref_t<decltype(select(samples[0]))>> parts;
    parts.reserve(samples.size());
    for (T& sample : samples) parts.push_back(std::move(select(sample)));
    return (*this)(std::move(parts));
  }

  // Integers become int64, which is what losses and embeddings take.
  template <typename T>
  static at::Tensor numbers(const std::vector<T>& samples) {
    using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, T>;
    std::vector<Wide> values(samples.begin(), samples.end());
    auto tensor =
        at::from_blob(values.data(), {std::ssize(values)}, c10::CppTypeToScalarType<Wide>::value);
    return std::same_as<T, bool> ? tensor.to(at::kBool) : tensor.clone();
  }

  template <typename T, size_t... Index>
  auto tuples(std::vector<T>& samples, std::index_sequence<Index...> /*indices*/) const {
    std::tuple parts{
        column(samples, [](T& sample) -> auto& { return std::get<Index>(sample); })...};
    if constexpr (is_instance<T, std::pair>) {
      return std::pair(std::move(std::get<0>(parts)), std::move(std::get<1>(parts)));
    } else {
      return parts;
    }
  }

  template <typename T>
  auto maps(std::vector<T>& samples) const {
    std::map<typename T::key_type, Collated<typename T::mapped_type>> batch;
    for (const auto& entry : samples[0]) {
      batch.emplace(entry.first, column(samples, [&](T& sample) -> auto& {
                      if (sample.size() != samples[0].size() || !sample.contains(entry.first)) {
                        fail_to_collate("are maps with different keys");
                      }
                      return sample.at(entry.first);
                    }));
    }
    return batch;
  }

  template <typename T>
  auto vectors(std::vector<T>& samples) const {
    for (const T& sample : samples) {
      if (sample.size() != samples[0].size()) fail_to_collate("are vectors of different lengths");
    }
    std::vector<Collated<typename T::value_type>> batch;
    batch.reserve(samples[0].size());
    for (size_t index = 0; index < samples[0].size(); ++index) {
      batch.push_back(column(samples, [&](T& sample) -> auto& { return sample[index]; }));
    }
    return batch;
  }
};

}  // namespace accel::detail
