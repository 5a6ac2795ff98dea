#include "cli/gpu_list.hpp"

#include "base/process.hpp"
#include "base/report.hpp"
#include "base/text.hpp"

namespace accel::detail {

std::vector<std::string> lines_from(const std::vector<std::string>& words,
                                    const Environment& environment) {
  try {
    const Captured result = capture({.words = words, .environment = environment}, Seconds(10));
    return split(result.exit_code == 0 ? trim(result.output) : "", '\n');
  } catch (const Error&) {
    return {};
  }
}

std::vector<std::string> list_gpus(const Environment& environment) {
  return lines_from({"nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader"},
                    environment);
}

int64_t count_visible_gpus(const Environment& environment) {
  const int64_t present = std::ssize(list_gpus(environment));
  const auto visible = environment.find("CUDA_VISIBLE_DEVICES");
  if (visible == environment.end()) return present;
  // CUDA reads up to the first entry that names no GPU. A container may lack nvidia-smi.
  int64_t count = 0;
  for (const std::string& entry : split(visible->second, ',')) {
    const int64_t index = parse_integer(entry).value_or(-1);
    const bool is_index = index >= 0 && (index < present || present == 0);
    if (!is_index && !entry.starts_with("GPU-") && !entry.starts_with("MIG-")) break;
    ++count;
  }
  return count;
}

}  // namespace accel::detail
