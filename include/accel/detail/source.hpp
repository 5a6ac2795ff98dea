// A dataset with its types erased, so that the loader itself is compiled code.
#pragma once

#include <accel/detail/codec.hpp>
#include <accel/detail/collate.hpp>
#include <accel/detail/empty_batch.hpp>
#include <accel/detail/leaves.hpp>
#include <accel/detail/stateful.hpp>
#include <accel/stream.hpp>

#include <ATen/core/Generator.h>
#include <torch/data/datasets/map.h>
#include <torch/data/datasets/shared.h>

#include <functional>
#include <memory>
#include <span>

namespace accel::detail {

/// A sample or a batch. Unlike `std::any` it also holds what cannot be copied.
using Erased = std::shared_ptr<void>;

/// Tracks which row of a batch is being read, to seed its random numbers and to name it in errors.
class BatchReading {
 public:
  /// Attributes random draws and errors to `row` from now on, or to the whole batch if it is unset.
  virtual void turn_to(std::optional<size_t> row) = 0;
  /// The generator to pass to a dataset's `get(index, generator)`.
  [[nodiscard]] virtual at::Generator generator_of(size_t row) const = 0;

  /// Returns `make(row)` for each row.
  template <typename Make>
  auto for_each_row(size_t rows, Make make) {
    std::vector<std::remove_cvref_t<decltype(make(rows))>> samples;
    samples.reserve(rows);
    for (size_t row = 0; row < rows; ++row) {
      turn_to(row);
      samples.push_back(make(row));
    }
    turn_to(std::nullopt);
    return samples;
  }

 protected:
  ~BatchReading() = default;
};

struct Source {
  /// Set for a dataset with random access. Workers call `fetch` concurrently.
  std::function<Erased(std::span<const size_t>, BatchReading&)> fetch;
  std::function<std::optional<size_t>()> size;

  /// Set for a stream. `read(n)` returns about n samples, or none at the end.
  std::function<std::vector<Erased>(size_t)> read;
  std::function<Erased(const std::vector<Erased>&)> collate;
  /// Empty for a stream that cannot start over.
  std::function<void(const StreamContext&)> restart;
  bool takes_context = false;
  /// Set for a stream that can save its position.
  std::optional<Stateful> state;

  Leaves (*leaves)(const Erased& batch) = nullptr;
  bool (*make_empty)(const Erased& one, const Erased& two) = nullptr;
  /// Null where the batch's type cannot be sent to another rank.
  std::string (*encode)(const Erased& batch) = nullptr;
  Erased (*decode)(std::string_view bytes) = nullptr;
};

template <typename Batch>
struct TypedSource : Source {
  using BatchType = Batch;

  TypedSource() {
    leaves = [](const Erased& batch) { return leaves_of(typed(batch)); };
    make_empty = [](const Erased& one, const Erased& two) {
      return detail::make_empty(typed(one), typed(two));
    };
    if constexpr (is_encodable<Batch>()) {
      encode = [](const Erased& batch) { return detail::encode(typed(batch)); };
      decode = [](std::string_view bytes) -> Erased {
        return std::make_shared<Batch>(detail::decode<Batch>(bytes));
      };
    }
  }

  static Batch& typed(const Erased& batch) { return *static_cast<Batch*>(batch.get()); }
};

template <typename T>
Erased make_erased(T value) {
  return std::make_shared<T>(std::move(value));
}

/// Returns the size of dim 0. Throws unless all tensors have the same.
size_t count_rows(const Leaves& leaves);
void select_rows(const Leaves& leaves, std::span<const size_t> rows);

/// Splits a batch of stacked tensors into its samples.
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

/// Returns a dataset's batch as a vector of samples. Anything but a vector is unstacked.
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

/// Whether `get_batch` is LibTorch's, which only calls `get` for each index.
template <typename Data>
concept GetsOneByOne =
    is_instance<std::remove_pointer_t<decltype(declaring_class(&Data::get_batch))>,
                torch::data::datasets::Dataset>;

template <typename Data>
auto fetch_from(Data& data, std::span<const size_t> indices, BatchReading& reading) {
  if constexpr (is_instance<Data, torch::data::datasets::MapDataset>) {
    // NOLINTBEGIN(*-const-cast): the accessors add const to members that get_batch changes.
    auto& inner = const_cast<Data::DatasetType&>(data.dataset());
    auto& transform = const_cast<Data::TransformType&>(data.transform());
    // NOLINTEND(*-const-cast)
    auto batch = fetch_from(inner, indices, reading);
    if constexpr (requires { transform.apply(std::move(batch[0])); }) {
      if (batch.size() == indices.size()) {
        return reading.for_each_row(
            batch.size(), [&](size_t row) { return transform.apply(std::move(batch[row])); });
      }
    }
    return transform.apply_batch(std::move(batch));
  } else if constexpr (requires(at::Generator generator) { data.get(size_t{}, generator); }) {
    return reading.for_each_row(indices.size(), [&](size_t row) {
      at::Generator generator = reading.generator_of(row);
      return data.get(indices[row], generator);
    });
  } else if constexpr (!GetsOneByOne<Data> && requires { data.get_batch(std::vector<size_t>()); }) {
    return data.get_batch(std::vector(indices.begin(), indices.end()));
  } else if constexpr (requires { data.get(size_t{}); }) {
    return reading.for_each_row(indices.size(), [&](size_t row) { return data.get(indices[row]); });
  } else if constexpr (GetsOneByOne<Data>) {  // Its get() is private.
    return reading.for_each_row(
        indices.size(), [&](size_t row) { return std::move(data.get_batch(indices[row])[0]); });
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

/// Returns the dataset that is wrapped by any number of `map` calls.
template <typename Data>
auto& unmapped(Data& data) {
  if constexpr (is_instance<Data, torch::data::datasets::MapDataset>) {
    return unmapped(const_cast<Data::DatasetType&>(data.dataset()));  // NOLINT(*-const-cast)
  } else {
    return data;
  }
}

/// `stream` must outlive the source.
template <typename Data>
void connect_stream(Source& source, Data& stream) {
  if constexpr (requires { stream.reset(StreamContext()); }) {
    source.restart = [&stream](const StreamContext& context) { stream.reset(context); };
    source.takes_context = true;
  } else if constexpr (requires { stream.reset(); }) {
    // A SharedBatchDataset declares reset() even where its source has none.
    if constexpr (!requires {
                    requires is_instance<Data, torch::data::datasets::SharedBatchDataset>;
                    requires !Data::is_stateful;
                  }) {
      source.restart = [&stream](const StreamContext& /*context*/) { stream.reset(); };
    }
  }
  // A ChunkDataset's state leaves out the chunks that its own threads have read ahead.
  if constexpr (SavesItself<Data> && !requires { stream.chunk_sampler(); }) {
    source.state = make_stateful(stream);
  }
}

template <typename Data, typename Collate>
auto make_stream_source(const std::shared_ptr<Data>& data, Collate collate) {
  using Samples = decltype(read_from(*data, 0));
  using Sample = Samples::value_type;
  TypedSource<std::invoke_result_t<Collate&, Samples>> source;
  connect_stream(source, unmapped(*data));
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
    samples.reserve(erased.size());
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
  source.fetch = [data, collate](std::span<const size_t> rows, BatchReading& /*reading*/) mutable {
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
    TypedSource<decltype(finish_batch(fetch_from(*data, {}, std::declval<BatchReading&>()),
                                      collate))>
        source;
    source.size = [data] { return data->size(); };
    source.fetch = [data, collate](std::span<const size_t> indices, BatchReading& reading) mutable {
      return make_erased(finish_batch(fetch_from(*data, indices, reading), collate));
    };
    return source;
  }
}

template <typename Data, typename Collate = DefaultCollate>
using BatchOf = decltype(make_source(std::declval<Data>(), std::declval<Collate>()))::BatchType;

}  // namespace accel::detail
