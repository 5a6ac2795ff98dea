// The limits that protect readers from hostile files. docs/limits.md states the same numbers.
#pragma once

#include <cstdint>

namespace accel::detail::file_limits {

struct JsonLimits {
  int64_t bytes;
  int64_t values;
  int64_t depth;
};
/// A safetensors header, an index or a manifest. The size is safetensors' own limit, and a tensor
/// takes about 8 values.
inline constexpr JsonLimits listing_json{.bytes = 100'000'000, .values = 2'000'000, .depth = 32};
/// An exported program, in which a call takes about 80 values, and a nested graph 7 levels.
inline constexpr JsonLimits program_json{.bytes = 256 << 20, .values = 10'000'000, .depth = 128};
inline constexpr int64_t module_depth = 64;

inline constexpr int64_t pickle_bytes = int64_t{256} << 20;
inline constexpr int64_t pickle_depth = 64;
/// Each number, string and container is a value, and a tensor takes about 25.
inline constexpr int64_t pickle_values = 2'000'000;
/// The limit for accel's own checkpoints, where a program may keep a long list of numbers.
inline constexpr int64_t own_pickle_values = 20'000'000;
/// How many times larger than its archive a compressed pickle or TorchScript source may be.
inline constexpr int64_t pickle_compression = 100;

inline constexpr int64_t zip_directory_bytes = 100'000'000;
/// The tensors of one model in all its files, and the length of their names in one file.
inline constexpr int64_t tensors = 1'000'000;
inline constexpr int64_t name_bytes = 100'000'000;

/// What a file may grow to when it is decompressed, or its expanded and sparse tensors filled in.
constexpr int64_t unpacked_bytes(int64_t file_bytes) {
  return (int64_t{256} << 20) + (32 * file_bytes);
}

}  // namespace accel::detail::file_limits
