// The table of contents of a safetensors file. It needs no LibTorch.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "base/integers.hpp"

namespace accel::detail {

struct StoredTensor {
  std::string name;
  /// As the format spells it, such as "F32".
  std::string dtype;
  std::vector<int64_t> shape;
  int64_t elements = 0;
  /// Its place in the file.
  Range bytes;
};

/// Reads no tensor's data. Throws, naming the file, unless every entry lies within it and has the
/// size that its shape and dtype call for.
std::vector<StoredTensor> read_safetensors_header(const std::filesystem::path& path);

}  // namespace accel::detail
