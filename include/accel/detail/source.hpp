// A dataset with its types erased, so that the loader itself is compiled code.
#pragma once

#include <accel/detail/codec.hpp>
#include <accel/detail/collate.hpp>
#include <accel/detail/leaves.hpp>

#include <ATen/core/Generator.h>

#include <functional>
#include <memory>
#include <span>

namespace accel::detail {

/// A sample or a batch. Unlike `std::any` it also holds what cannot be copied.
using Erased = std::shared_ptr<void>;

struct Source {
  /// Datasets with random access have `fetch`, which workers call at the same time. Its second
  /// argument makes the generator of the batch's n-th sample.
  std::function<Erased(std::span<const size_t>, const std::function<at::Generator(size_t)>&)> fetch;
  std::function<std::optional<size_t>()> size;

  /// Streams have these instead. `read` returns about as many samples as asked, or none at the end.
  std::function<void()> restart;
  std::function<std::vector<Erased>(size_t)> read;
  std::function<Erased(const std::vector<Erased>&)> collate;

  Leaves (*leaves)(const Erased& batch) = nullptr;
  /// Null where the batch's type cannot be sent to another rank.
  std::string (*encode)(const Erased& batch) = nullptr;
  Erased (*decode)(std::string_view bytes) = nullptr;
};

template <typename Batch>
struct TypedSource : Source {
  using BatchType = Batch;

  TypedSource() {
    leaves = [](const Erased& batch) { return leaves_of(*static_cast<Batch*>(batch.get())); };
    if constexpr (is_encodable<Batch>()) {
      encode = [](const Erased& batch) {
        return detail::encode(*static_cast<Batch*>(batch.get()));
      };
      decode = [](std::string_view bytes) -> Erased {
        return std::make_shared<Batch>(detail::decode<Batch>(bytes));
      };
    }
  }
};

template <typename T>
Erased make_erased(T value) {
  return std::make_shared<T>(std::move(value));
}

/// The size of dim 0, which all tensors must share.
size_t count_rows(const Leaves& leaves);
void select_rows(const Leaves& leaves, std::span<const size_t> rows);

/// The samples of a batch of stacked tensors.
template <typename T>
std::vector<T> unstack(T batch) {
  std::vector<T> samples(count_rows(leaves_of(batch)), batch);
  for (size_t row = 0; row < samples.size(); ++row) {
    for (at::Tensor* tensor : leaves_of(samples[row]).tensors) {
      *tensor = tensor->select(0, static_cast<int64_t>(row));
    }
  }
  return samples;
}

/// A vector counts as samples, and anything else as a batch that the dataset has stacked itself.
template <typename T>
auto as_samples(T batch) {
  if constexpr (VectorType<T>) {
    return batch;
  } else {
    static_assert(holds_tensors<T>(), "this dataset's batches cannot be split into samples");
    return unstack(std::move(batch));
  }
}

template <typename T, typename Collate>
auto finish_batch(T batch, Collate& collate) {
  if constexpr (!VectorType<T> && std::same_as<Collate, DefaultCollate>) {
    return batch;
  } else {
    return collate(as_samples(std::move(batch)));
  }
}

template <typename Data>
auto fetch_from(Data& data, std::span<const size_t> indices,
                const std::function<at::Generator(size_t)>& generator_of) {
  if constexpr (requires(at::Generator generator) { data.get(size_t{}, generator); }) {
    std::vector<decltype(data.get(size_t{}, std::declval<at::Generator&>()))> samples;
    samples.reserve(indices.size());
    for (const size_t index : indices) {
      at::Generator generator = generator_of(samples.size());
      samples.push_back(data.get(index, generator));
    }
    return samples;
  } else if constexpr (requires { data.get_batch(std::vector<size_t>()); }) {
    return data.get_batch(std::vector(indices.begin(), indices.end()));
  } else if constexpr (requires { data.get(size_t{}); }) {
    std::vector<decltype(data.get(size_t{}))> samples;
    samples.reserve(indices.size());
    for (const size_t index : indices) samples.push_back(data.get(index));
    return samples;
  } else {
    static_assert(never<Data>,
                  "accel::DataLoader takes tensors, a dataset with get(size_t) or "
                  "get_batch(ArrayRef<size_t>), or a stream with next() or get_batch(size_t). "
                  "Other batch request types are not supported.");
  }
}

template <typename Data>
auto read_from(Data& data, size_t count) {
  if constexpr (requires { data.next(); }) {
    std::vector<typename decltype(data.next())::value_type> samples;
    if (auto sample = data.next()) samples.push_back(std::move(*sample));
    return samples;
  } else if constexpr (OptionalType<decltype(data.get_batch(count))>) {
    auto batch = data.get_batch(count);
    return batch ? as_samples(std::move(*batch)) : decltype(as_samples(std::move(*batch)))();
  } else {
    return as_samples(data.get_batch(count));
  }
}

template <typename Data>
concept Stream = requires(Data data) { data.next().has_value(); } ||
                 std::same_as<typename Data::BatchRequestType, size_t>;

template <typename Data, typename Collate>
auto make_stream_source(const std::shared_ptr<Data>& data, Collate collate) {
  using Samples = decltype(read_from(*data, 0));
  using Sample = Samples::value_type;
  TypedSource<std::invoke_result_t<Collate&, Samples>> source;
  source.restart = [data] {
    // MapDataset declares reset() even where its source has none.
    if constexpr (requires {
                    requires !Data::is_stateful;
                    typename Data::DatasetType;
                  }) {
      return;
    } else if constexpr (requires { (*data).reset(); }) {
      (*data).reset();
    }
  };
  source.size = [data]() -> std::optional<size_t> {
    // A stateful dataset says itself when it has ended.
    if constexpr (requires { requires !Data::is_stateful; }) return data->size();
    return std::nullopt;
  };
  source.read = [data](size_t count) {
    std::vector<Erased> samples;
    for (auto&& sample : read_from(*data, count)) samples.push_back(make_erased(std::move(sample)));
    return samples;
  };
  source.collate = [collate](const std::vector<Erased>& erased) mutable {
    Samples samples;
    for (const Erased& sample : erased) samples.push_back(*static_cast<Sample*>(sample.get()));
    return make_erased(collate(std::move(samples)));
  };
  return source;
}

template <typename Data, typename Collate>
auto fetch_rows(Data batch, std::span<const size_t> rows, Collate& collate) {
  select_rows(leaves_of(batch), rows);
  if constexpr (std::same_as<Collate, DefaultCollate>) {
    return batch;
  } else {
    return collate(unstack(std::move(batch)));
  }
}

template <typename Data, typename Collate>
auto make_tensor_source(Data data, Collate collate) {
  TypedSource<decltype(fetch_rows(data, {}, collate))> source;
  source.size = [rows = count_rows(leaves_of(data))] { return rows; };
  source.fetch = [data, collate](auto rows, const auto& /*generator_of*/) mutable {
    return make_erased(fetch_rows(data, rows, collate));
  };
  return source;
}

template <typename Data, typename Collate>
auto make_source(Data data, Collate collate) {  // NOLINT(*-value-param): some branches move.
  if constexpr (holds_tensors<Data>()) {
    return make_tensor_source(std::move(data), std::move(collate));
  } else if constexpr (!is_instance<Data, std::shared_ptr>) {
    return make_source(std::make_shared<Data>(std::move(data)), std::move(collate));
  } else if constexpr (Stream<typename Data::element_type>) {
    return make_stream_source(data, std::move(collate));
  } else {
    TypedSource<decltype(finish_batch(fetch_from(*data, {}, {}), collate))> source;
    source.size = [data] { return data->size(); };
    source.fetch = [data, collate](auto indices, const auto& generator_of) mutable {
      return make_erased(finish_batch(fetch_from(*data, indices, generator_of), collate));
    };
    return source;
  }
}

template <typename Data, typename Collate = DefaultCollate>
using BatchOf = decltype(make_source(std::declval<Data>(), std::declval<Collate>()))::BatchType;

}  // namespace accel::detail
