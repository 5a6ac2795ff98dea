#include "base/process_table.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>

#include "base/variables.hpp"

namespace accel::detail {
namespace {

std::vector<std::string> process_entries(pid_t process, std::string_view file, char separator) {
  std::ifstream stream(fmt::format("/proc/{}/{}", process, file));
  std::vector<std::string> entries;
  for (std::string entry; std::getline(stream, entry, separator);) entries.push_back(entry);
  return entries;
}

uint64_t status_field(pid_t process, std::string_view name, int base) {
  for (const std::string& line : process_entries(process, "status", '\n')) {
    if (line.starts_with(name)) return std::stoull(line.substr(name.size()), nullptr, base);
  }
  return 0;
}

}  // namespace

pid_t parent_of(pid_t process) { return static_cast<pid_t>(status_field(process, "PPid:", 10)); }

std::vector<Environment> ancestors_environments() {
  std::vector<Environment> environments;
  for (pid_t process = getppid(); process > 0; process = parent_of(process)) {
    environments.push_back(parse_environment(process_entries(process, "environ", '\0')));
  }
  return environments;
}

std::vector<std::string> own_command_line() { return process_entries(getpid(), "cmdline", '\0'); }

bool survives_signal(pid_t process, int number) {
  const uint64_t mask = status_field(process, "SigCgt:", 16) | status_field(process, "SigIgn:", 16);
  return ((mask >> (number - 1)) & 1) != 0;
}

}  // namespace accel::detail
