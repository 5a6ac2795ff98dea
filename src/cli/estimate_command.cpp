// accel estimate-memory: which strategy fits.
#include <accel/memory.hpp>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/report.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"
#include "config/config.hpp"
#include "config/values.hpp"
#include "formats/safetensors.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view estimate_help = R"(Usage: accel estimate-memory MODEL... [FLAGS]

Prints the memory that each rank needs under each sharding strategy, without activations. MODEL is a
count of parameters, such as 124M or 7B, or safetensors files, or a folder of them.

  --num_processes N         The ranks that the model is sharded over (2)
  --mixed_precision TYPE    no, fp16, bf16 or fp8 (no)
  --amp_level LEVEL         o1, o2 or o3 (o1)
  --optimizer NAME          adamw, adam, momentum or sgd (adamw)
  --gradient_accumulation_steps N
                            The micro-batches of one update (1)
)";

struct ModelSize {
  int64_t parameters = 0;
  int64_t largest = 0;
};

std::optional<int64_t> parse_count(std::string_view text) {
  constexpr double most = 1e16;
  const std::map<std::string, double> factors{{"k", 1e3}, {"m", 1e6}, {"b", 1e9}, {"t", 1e12}};
  const auto factor = factors.find(text.empty() ? "" : lower_case(text.substr(text.size() - 1)));
  if (factor != factors.end()) text.remove_suffix(1);
  const double count =
      parse_number(text).value_or(0) * (factor != factors.end() ? factor->second : 1);
  return count >= 1 && count <= most ? std::optional(std::llround(count)) : std::nullopt;
}

std::vector<std::filesystem::path> files_at(const std::filesystem::path& path) {
  if (!is_directory(path)) return {path};
  std::vector<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    if (entry.path().extension() == ".safetensors") files.push_back(entry.path());
  }
  if (files.empty()) fail("{} holds no .safetensors file", printable(path.string()));
  return files;
}

ModelSize measure(const std::vector<std::string>& models) {
  if (models.empty()) fail("estimate-memory needs a count of parameters or safetensors files");
  ModelSize size;
  // A folder may hold one model in several variants, and a file may be named twice.
  std::map<std::string, int64_t> tensors;
  for (const std::string& model : models) {
    if (std::error_code ignored; !std::filesystem::exists(model, ignored)) {
      const auto count = parse_count(model);
      if (!count) fail("{} is neither a file nor a count such as 124M", printable(model));
      size.parameters += *count;
      continue;
    }
    for (const auto& file : files_at(model)) {
      for (const auto& [name, tensor] : read_safetensors(std::make_shared<InputFile>(file))) {
        tensors[tensor->entry_name] = tensor->elements;
      }
    }
  }
  for (const auto& [name, elements] : tensors) {
    size.parameters += elements;
    size.largest = std::max(size.largest, elements);
  }
  return size;
}

int64_t states_of(const std::string& optimizer) {
  const std::map<std::string, int64_t> states{
      {"adamw", 2}, {"adam", 2}, {"momentum", 1}, {"sgd", 0}};
  const auto found = states.find(lower_case(optimizer));
  if (found != states.end()) return found->second;
  fail("--optimizer is '{}', but must be adamw, adam, momentum or sgd", printable(optimizer));
}

MemoryOptions read_flags(const CommandLine& line) {
  MemoryOptions options{.dp_shard_size = 2};
  Config config;
  for (const auto& [flag, value] : line.flags) {
    if (flag == "--optimizer") {
      options.optimizer_states = states_of(value);
    } else {
      config.set(key_named(flag.substr(2)), value, {.place = flag});
    }
  }
  config.check();
  fail_on(config.refusals());
  if (config.find("num_processes") != nullptr)
    options.dp_shard_size = config.integer("num_processes");
  options.gradient_accumulation_steps = config.integer("gradient_accumulation_steps");
  options.mixed_precision = choice_of<PrecisionType>(config, "mixed_precision");
  options.amp_level = choice_of<AmpLevel>(config, "amp_level");
  return options;
}

std::string in_units(int64_t bytes) {
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB"};
  auto value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < units.size(); ++unit) value /= 1024;
  return bytes == 0 ? "-" : fmt::format("{:.1f} {}", value, units.at(unit));
}

}  // namespace

int estimate_memory_command(Words words) {
  const auto line = read_command_line(words, estimate_help,
                                      {"--num_processes=", "--mixed_precision=", "--amp_level=",
                                       "--optimizer=", "--gradient_accumulation_steps="});
  if (!line) return 0;
  MemoryOptions options = read_flags(*line);
  const ModelSize size = measure(line->operands);
  options.largest_unit = size.largest;

  constexpr std::string_view row = "{:<16}{:>12}{:>12}{:>12}{:>12}{:>12}\n";
  std::string table =
      fmt::format(row, "Strategy", "Weights", "Gradients", "Optimizer", "Buffers", "Total");
  const auto names = choices_of(*key_named("sharding_strategy").row);
  for (size_t stage = 0; stage <= 3; ++stage) {
    options.sharding_strategy = static_cast<ShardingStrategy>(stage);
    const MemoryEstimate need = estimate_memory(size.parameters, options);
    table +=
        fmt::format(row, names[stage], in_units(need.weights), in_units(need.gradients),
                    in_units(need.optimizer_state), in_units(need.buffers), in_units(need.total()));
  }
  fmt::print("{} parameters, on each of {} ranks:\n\n{}\n{}\n", size.parameters,
             options.dp_shard_size, table,
             size.largest > 0 ? "Activations come on top. Buffers assume one tensor per unit."
                              : "Activations, and buffers for a few units, come on top.");
  return 0;
}

}  // namespace accel::detail
