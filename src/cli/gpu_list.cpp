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

}  // namespace accel::detail
