// Reading and writing the bytes of files, whose numbers are all little-endian.
#pragma once

#include <bit>
#include <cstring>
#include <functional>
#include <string>
#include <string_view>

#include "formats/files.hpp"

namespace accel::detail {

static_assert(std::endian::native == std::endian::little,
              "tensors are stored as they lie in memory");

/// Receives a file's bytes in order. It is empty on a rank that only takes part in gathering them.
using Sink = std::function<void(std::string_view)>;

/// Concatenates the bytes of the numbers, each as wide as its type.
template <typename... Numbers>
std::string little_endian(Numbers... numbers) {
  return (std::string() + ... +
          std::string(reinterpret_cast<const char*>(&numbers), sizeof numbers));
}

/// Throws `Malformed` if the file is the short text that Git LFS leaves in place of the real one.
inline void require_no_lfs_pointer(const InputFile& file) {
  constexpr std::string_view start = "version https://git-lfs";
  if (file.size() < std::ssize(start) || file.read(0, start.size()) != start) return;
  throw Malformed("it is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`");
}

/// A cursor over bytes in memory. It throws `Malformed` rather than read past their end.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  [[nodiscard]] std::string_view rest() const { return rest_; }

  std::string_view take(uint64_t count) {
    if (count > rest_.size()) throw Malformed("a record is cut short");
    const auto taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <typename Number>
  Number number() {
    Number value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

 private:
  std::string_view rest_;
};

}  // namespace accel::detail
