// The folder that prepare.py makes, and the one that transformers loads.
#pragma once

#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "model.hpp"

namespace gpt2 {

inline std::ifstream open_prepared(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (file && is_regular_file(path)) return file;
  throw std::runtime_error(fmt::format("cannot read {}. Make it with prepare.py.", path.string()));
}

inline Config read_config(const std::filesystem::path& path, double dropout) try {
  const auto json = nlohmann::json::parse(open_prepared(path));
  if (json.at("model_type") != "gpt2" || json.at("activation_function") != "gelu_new") {
    throw std::runtime_error(path.string() + " describes another model than GPT-2");
  }
  return {json.at("vocab_size"),
          json.at("n_positions"),
          json.at("n_embd"),
          json.at("n_head"),
          json.at("n_layer"),
          json.at("layer_norm_epsilon"),
          dropout};
} catch (const nlohmann::json::exception& error) {
  throw std::runtime_error(fmt::format("cannot read {}: {}", path.string(), error.what()));
}

/// Each row has `context` tokens and the one that follows.
inline torch::Tensor read_rows(const std::filesystem::path& path, int64_t context,
                               const Config& config) {
  open_prepared(path);
  const auto count = static_cast<int64_t>(file_size(path) / sizeof(int32_t));
  if (context > config.n_positions || count <= 2 * context) {
    throw std::runtime_error(fmt::format(
        "a context of {} is too long: the model takes {} tokens, and {} has {} for two rows",
        context, config.n_positions, path.string(), count));
  }
  const auto tokens = torch::from_file(path.string(), false, count, torch::kInt);
  if (tokens.min().item<int64_t>() < 0 || tokens.max().item<int64_t>() >= config.vocab_size) {
    throw std::runtime_error(path.string() + " has tokens that are not in the model's vocabulary");
  }
  return tokens.unfold(0, context + 1, context);
}

/// The published file lacks the prefix, and also holds attention masks.
inline std::optional<std::string> own_name(const std::string& name) {
  if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias")) return std::nullopt;
  return name.starts_with("transformer.") ? name : "transformer." + name;
}

/// The config and the tokenizer.
inline void copy_all_but_weights(const std::filesystem::path& from,
                                 const std::filesystem::path& to) {
  for (const auto& file : std::filesystem::directory_iterator(from)) {
    if (file.path().extension() != ".json" && file.path().extension() != ".txt") continue;
    copy_file(file, to / file.path().filename(), std::filesystem::copy_options::overwrite_existing);
  }
}

}  // namespace gpt2
