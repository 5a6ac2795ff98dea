// The IDX files of MNIST and Fashion-MNIST: two zero bytes, a type, the number of dims, each dim's
// size as a big-endian 32-bit number, and then the elements.
#pragma once

#include <torch/torch.h>
#include <zlib.h>

#include <array>
#include <filesystem>
#include <memory>

namespace example {

/// Reads `path`, or else `path`.gz, as a byte tensor. zlib passes plain files through.
inline torch::Tensor read_idx(std::filesystem::path path) {
  if (!std::filesystem::exists(path)) path += ".gz";
  const auto damaged = [&](const std::string& reason) {
    return std::runtime_error(path.string() + " " + reason);
  };
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) {
    throw damaged(
        "cannot be opened. Install Debian's dataset-fashion-mnist, or pass --data FOLDER.");
  }
  const auto read = [&](void* target, size_t bytes) {
    if (gzfread(target, 1, bytes, file.get()) != bytes) throw damaged("is cut short or damaged");
  };

  constexpr uint8_t unsigned_bytes = 0x08;
  constexpr int64_t most_elements = int64_t{1} << 32;
  std::array<uint8_t, 4> word{};
  read(word.data(), word.size());
  if (word[0] != 0 || word[1] != 0 || word[2] != unsigned_bytes || word[3] == 0) {
    throw damaged("is not an IDX file of bytes");
  }
  std::vector<int64_t> sizes(word[3]);
  int64_t elements = 1;
  for (int64_t& size : sizes) {
    read(word.data(), word.size());
    for (const uint8_t byte : word) size = (size << 8) | byte;
    if (size == 0 || size > most_elements / elements) throw damaged("has an impossible size");
    elements *= size;
  }
  auto tensor = torch::empty(sizes, torch::kByte);
  read(tensor.data_ptr(), elements);
  // Reading past the end also makes zlib verify its checksum.
  if (gzread(file.get(), word.data(), 1) != 0)
    throw damaged("is longer than its header says, or damaged");
  return tensor;
}

}  // namespace example
