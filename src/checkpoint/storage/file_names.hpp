// What each part of a checkpoint is called.
#pragma once

#include <accel/constants.hpp>

#include <fmt/format.h>

#include "checkpoint/storage/weight_files.hpp"

namespace accel::detail {

/// Holds the state for which Accelerate's checkpoints have no file.
inline constexpr const char* state_file = "accel_state.bin";

/// "optimizer.bin", then "optimizer_1.bin" and so on.
inline std::string indexed_file(std::string_view stem, size_t index,
                                std::string_view extension = ".bin") {
  return index == 0 ? fmt::format("{}{}", stem, extension)
                    : fmt::format("{}_{}{}", stem, index, extension);
}

inline std::string model_file(size_t index, Serialization serialization) {
  return serialization == Serialization::Safetensors
             ? indexed_file(SAFE_MODEL_NAME, index, ".safetensors")
             : indexed_file(MODEL_NAME, index);
}

inline std::string parts_file(std::string_view stem, size_t index, int64_t rank) {
  return fmt::format("{}_{}_rank{}.safetensors", stem, index, rank);
}

inline std::string generator_file(int64_t rank) {
  return fmt::format("{}_{}.pkl", RNG_STATE_NAME, rank);
}
inline std::string object_file(size_t index) {
  return fmt::format("custom_checkpoint_{}.pkl", index);
}
/// Holds the state that differs from rank to rank.
inline std::string rank_file(int64_t rank) { return fmt::format("accel_state_rank{}.bin", rank); }

}  // namespace accel::detail
