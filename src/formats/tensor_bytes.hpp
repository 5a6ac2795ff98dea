// Tensors as a dtype, a shape and a source of bytes, so that the formats need no LibTorch.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "base/integers.hpp"
#include "formats/bytes.hpp"

namespace accel::detail {

/// A dtype, with its name in each format. A name is empty if that format lacks the dtype.
struct ElementType {
  std::string_view name;  ///< As in Python, without "torch.".
  std::string_view in_safetensors;
  std::string_view storage_class;
  int64_t bits;
};

/// Null if no type has that name.
const ElementType* find_element_type(std::string_view ElementType::* field, std::string_view name);

using Shape = std::vector<int64_t>;

/// Strides, in elements, of a tensor in row-major order.
Shape row_major(const Shape& shape);

/// A tensor that can be written to a file, whether it lies in memory or in another file.
class TensorBytes {
 public:
  /// Throws `Malformed` if its size is negative, overflows or is no whole number of bytes.
  TensorBytes(const ElementType& element_type, Shape sizes);
  TensorBytes(const TensorBytes&) = delete;
  TensorBytes& operator=(const TensorBytes&) = delete;
  virtual ~TensorBytes() = default;

  /// Passes the elements to `sink`, in row-major order.
  virtual void stream(const Sink& sink) const = 0;

  /// "float32[8, 128]"
  [[nodiscard]] std::string describe() const;

  const ElementType& type;
  Shape shape;
  int64_t elements = 1;
  int64_t bytes = 0;
};

/// A state dict to be written. Tied weights share one `TensorBytes`.
using NamedBytes = std::vector<std::pair<std::string, std::shared_ptr<const TensorBytes>>>;

class DeflatedRecord;
class StoredTensor;

/// Where in a file a contiguous range of a tensor's memory lies.
struct Extent {
  std::shared_ptr<const InputFile> file;
  int64_t offset = 0;
  Range elements;
  /// If set, `offset` is relative to the inflated contents of this zip record.
  std::shared_ptr<const DeflatedRecord> deflated{};
};

/// The dense tensors that make up a sparse one. They have not been validated against each other.
struct SparseParts {
  enum class Layout : std::uint8_t { Coo, Csr, Csc, Bsr, Bsc };
  Layout layout = Layout::Coo;
  /// The indices, of which the compressed layouts have two, and then the values.
  std::vector<std::shared_ptr<const StoredTensor>> parts{};
};

/// A tensor in one file or many. Nothing is read until it is asked for.
class StoredTensor final : public TensorBytes {
 public:
  /// Throws `Malformed` if the strides overflow.
  StoredTensor(const ElementType& element_type, Shape sizes, Shape strides);
  StoredTensor(const Shape& sizes, SparseParts parts);

  /// The number of elements of memory from the first element to the last.
  [[nodiscard]] int64_t span() const { return span_; }
  [[nodiscard]] const Shape& strides() const { return strides_; }

  /// The size of the largest file that holds some of it.
  [[nodiscard]] int64_t file_bytes() const;

  /// Throws `Malformed` unless the extent lies within both the span and its file.
  void add(Extent extent);
  /// Whether `read` would find all these elements.
  [[nodiscard]] bool has(Range wanted, const Shape& order) const;

  /// Reads the `wanted` range of the memory that the tensor would have with the dense strides
  /// `order`. Like `stream`, it throws for a sparse tensor.
  void read(Range wanted, const Shape& order, char* target) const;
  void stream(const Sink& sink) const override;

  /// The name under which a safetensors file stores it. Its other names are aliases.
  std::string entry_name;
  /// Set for a sparse tensor, which has no extents of its own.
  std::optional<SparseParts> sparse;

 private:
  [[nodiscard]] bool has_strides(const Shape& order) const;
  /// Returns false at a gap.
  bool for_each_extent(Range wanted, const std::function<void(const Extent&)>& visit) const;
  void read_memory(Range wanted, char* target) const;

  Shape strides_;
  int64_t span_ = 0;
  std::multimap<int64_t, Extent> extents_;  // By their first element.
};

using StoredTensors = std::map<std::string, std::shared_ptr<const StoredTensor>>;

}  // namespace accel::detail
