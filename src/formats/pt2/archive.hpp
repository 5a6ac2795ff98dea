// The zip archive that `torch.export.save` writes.
#pragma once

#include "formats/json.hpp"
#include "formats/tensor_bytes.hpp"
#include "formats/zip.hpp"

namespace accel::detail {

/// A parameter, buffer or constant in the archive. Tied ones have the same record and place in it.
struct ArchivedTensor {
  std::string record;
  const ElementType* type = nullptr;
  Shape sizes;
  Shape strides;
  /// From its first element to its last, within the record.
  Range bytes;
  bool is_parameter = false;
  bool requires_grad = false;
};

/// Its calls throw `Malformed`, or nlohmann's errors for a missing or mistyped field.
class Pt2Archive {
 public:
  explicit Pt2Archive(std::shared_ptr<const InputFile> file);

  /// Compares every record with its checksum.
  void verify() const;
  /// The JSON of the program.
  [[nodiscard]] Json program() const;
  /// By name. `kind` is "weights" for the state dict, or "constants". Refuses anything pickled.
  [[nodiscard]] std::map<std::string, ArchivedTensor> tensors(std::string_view kind) const;

  /// Throws `Damage` if it reads a whole record that has changed since `verify`.
  void read(const std::string& record, int64_t offset, std::span<char> bytes) const;

 private:
  [[nodiscard]] const ZipRecord& find(const std::string& name) const;
  [[nodiscard]] std::string read_text(const std::string& name) const;
  [[nodiscard]] Json read_json(const std::string& name) const;

  std::shared_ptr<const InputFile> file_;
  /// By their names below the archive's one folder.
  std::map<std::string, ZipRecord> records_;
  std::string model_;
};

}  // namespace accel::detail
