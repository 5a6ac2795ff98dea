// The file names of checkpoints and profiles, which are the same as Accelerate's.
#pragma once

#include <string_view>

namespace accel {

// These are stems. An index and an extension follow, as in "optimizer_1.bin".
inline constexpr std::string_view MODEL_NAME = "pytorch_model";
inline constexpr std::string_view SAFE_MODEL_NAME = "model";
inline constexpr std::string_view FSDP_MODEL_NAME = "pytorch_model_fsdp";
inline constexpr std::string_view OPTIMIZER_NAME = "optimizer";
inline constexpr std::string_view SCHEDULER_NAME = "scheduler";
inline constexpr std::string_view SAMPLER_NAME = "sampler";
inline constexpr std::string_view RNG_STATE_NAME = "random_states";

inline constexpr std::string_view SCALER_NAME = "scaler.pt";

inline constexpr std::string_view WEIGHTS_NAME = "pytorch_model.bin";
inline constexpr std::string_view WEIGHTS_PATTERN_NAME = "pytorch_model{suffix}.bin";
inline constexpr std::string_view WEIGHTS_INDEX_NAME = "pytorch_model.bin.index.json";
inline constexpr std::string_view SAFE_WEIGHTS_NAME = "model.safetensors";
inline constexpr std::string_view SAFE_WEIGHTS_PATTERN_NAME = "model{suffix}.safetensors";
inline constexpr std::string_view SAFE_WEIGHTS_INDEX_NAME = "model.safetensors.index.json";

inline constexpr std::string_view PROFILE_PATTERN_NAME = "profile_{suffix}.json";

}  // namespace accel
