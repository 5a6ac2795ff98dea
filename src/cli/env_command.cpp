// accel env: what a bug report needs.
#include <accel/capabilities.hpp>

#include <sys/mman.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <fstream>

#include "base/build.hpp"
#include "base/machine.hpp"
#include "base/process.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "cli/built_in.hpp"
#include "cli/commands.hpp"
#include "cli/forwarding.hpp"
#include "cli/gpu_list.hpp"
#include "config/reading/files.hpp"
#include "config/reading/render.hpp"
#include "config/reading/resolve.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view env_help = R"(Usage: accel env [--config_file FILE]

Prints versions, devices, transports, variables and the resolved settings, for a bug report.
)";

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("model name")) return split(line, ':').back();
  }
  return "unknown";
}

void print_machine(const Environment& environment) {
  const auto row = [](std::string_view name, std::string_view value) {
    fmt::print("{:<12}{}\n", name, value);
  };
  utsname system{};
  uname(&system);
  const std::string mpiexec = built_in_path(ACCEL_MPIEXEC);
  const auto mpirun = lines_from({mpiexec, "--version"}, environment);
  const auto gpus = list_gpus(environment);
  const bool has_mpi = !mpiexec.empty();
  const int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  row("accel", fmt::format("{}, built with {}", version(), ACCEL_COMPILER));
  row("LibTorch", built_in_path(ACCEL_LIBTORCH));
  row("CUDA", built_with_cuda() ? "built in, with NCCL" : "not built in");
  row("MPI", !has_mpi
                 ? "not built in"
                 : fmt::format("{}: {}", mpiexec, mpirun.empty() ? "does not run" : mpirun[0]));
  row("System", fmt::format("{} {} {}", system.sysname, system.release, system.machine));
  row("CPU", fmt::format("{}, {} usable core(s)", processor_name(), usable_cores()));
  row("Memory", fmt::format("{} MiB", memory >> 20));
  for (const std::string& gpu : gpus) row("GPU", gpu);
  if (gpus.empty()) row("GPU", "none");
  const File shared(memfd_create("accel", MFD_CLOEXEC));
  row("Transports", fmt::format("{}{}TCPStore", shared.get() >= 0 ? "shared windows, " : "",
                                has_mpi ? "MPI, " : ""));
  for (const auto& [name, value] : environment) {
    for (const char* prefix : {"ACCEL_", "OMP_", "MKL_", "OMPI_MCA_", "PRTE_MCA_", "GLIBC_",
                               "CUDA_", "NCCL_", "TORCH_NCCL_"}) {
      if (!name.starts_with(prefix)) continue;
      // The settings show those of accel's that it knows.
      const bool is_hidden = name.starts_with("ACCEL_") || may_be_secret(name, value);
      row("Variable", is_hidden ? name + " is set" : fmt::format("{}={}", name, printable(value)));
    }
  }
  const auto path = default_config_path(environment);
  row("Default", path.string() + (access(path.c_str(), F_OK) == 0 ? "" : " (not there)"));
}

}  // namespace

int env_command(Words words) {
  const Arguments arguments = parse_arguments(words);
  if (arguments.help) {
    fmt::print("{}", env_help);
    return 0;
  }
  if (!arguments.program.empty()) fail("accel env takes no program. See accel env --help.");
  const Environment environment = read_environment();
  print_machine(environment);
  // A broken config is worth reporting too.
  try {
    fmt::print("\n{}", render_settings(resolve(arguments, environment).config));
  } catch (const Error& error) {
    fmt::print("\n{}\n", error.what());
  }
  return 0;
}

}  // namespace accel::detail
