#include "cli/job_command.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>

#include "base/console.hpp"
#include "base/integers.hpp"
#include "base/report.hpp"
#include "base/sockets.hpp"
#include "base/text.hpp"
#include "cli/failure_mark.hpp"

namespace accel::detail {
namespace {

// mpirun acts on some words wherever they stand, such as ":" and "--mca", and drops empty ones and
// quotes. So each word travels behind a "+", with unusual characters in percent encoding.
std::string shield(std::string_view word) {
  constexpr std::string_view plain = "_-./=,";
  std::string result = "+";
  for (const char letter : word) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool is_plain = std::isalnum(byte) != 0 || plain.find(letter) != std::string_view::npos;
    result += is_plain ? std::string(1, letter) : fmt::format("%{:02X}", byte);
  }
  return result;
}

// ssh passes on no variables. All travel, except those that describe this machine or session.
bool travels(std::string_view name) {
  const auto is_part = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_';
  };
  for (const char* prefix : {"SSH_", "SLURM_", "OMPI_", "PRTE_", "PMIX_", "XDG_", "DBUS_"}) {
    if (name.starts_with(prefix)) return false;
  }
  for (const char* own : {"_", "DISPLAY", "HOST", "HOSTNAME", "OLDPWD", "PWD", "SHLVL", "TMPDIR"}) {
    if (name == own) return false;
  }
  return std::ranges::all_of(name, is_part);
}

void add_mpirun(Command& command, const Placement& placement) {
  auto& words = command.words;
  words = {ACCEL_MPIEXEC, "--allow-run-as-root",          "--oversubscribe", "--bind-to", "none",
           "-n",          std::to_string(placement.ranks)};
  const auto set_default = [&](const std::string& parameter, const char* value) {
    command.environment.emplace("OMPI_MCA_" + parameter, value);
  };
  if (placement.machines == 1) {
    // Probing for networks that one machine does not need takes a second, and prints warnings.
    set_default("pml", "ob1");
    set_default("btl", "^tcp,ofi,uct,openib");
  }
  if (!placement.hosts.empty()) {
    std::vector<std::string> hosts;
    hosts.reserve(placement.hosts.size());
    for (const Host& host : placement.hosts) {
      hosts.push_back(fmt::format("{}:{}", host.name, host.slots));
    }
    words.insert(words.end(), {"--host", fmt::to_string(fmt::join(hosts, ","))});
    for (const auto& [name, value] : command.environment) {
      if (travels(name)) words.insert(words.end(), {"-x", name});
    }
  } else if (placement.machines > 1) {
    const int64_t each = divide_up(placement.ranks, placement.machines);
    words.insert(words.end(), {"--map-by", fmt::format("ppr:{}:node", each)});
  } else {
    // Keeps the job on this machine inside a larger allocation. Open MPI 5 reads the second name.
    set_default("ras", "^slurm");
    command.environment.emplace("PRTE_MCA_ras", "^slurm");
  }
  // mpirun's own srun must share the machines with the step that this launcher runs in.
  if (command.environment.contains("SLURM_JOB_ID")) command.environment["SLURM_OVERLAP"] = "1";
}

void add_meeting_place(Environment& environment, const Config& config, const Placement& placement,
                       int free_port) {
  const bool is_local = placement.machines == 1;
  environment["MASTER_ADDR"] =
      is_local ? std::string(loopback_address) : config.text("main_process_ip");
  environment["MASTER_PORT"] =
      is_local ? std::to_string(free_port) : config.text("main_process_port");
  environment["ACCEL_RANK"] = std::to_string(placement.own_ranks.begin);
  environment["ACCEL_RANKS"] = std::to_string(placement.ranks);
  environment["LOCAL_WORLD_SIZE"] = std::to_string(placement.own_ranks.size());
  environment.erase("TORCHELASTIC_USE_AGENT_STORE");
}

}  // namespace

std::filesystem::path own_path() { return std::filesystem::read_symlink("/proc/self/exe"); }

Command job_command(const Config& config, const Placement& placement, Words program,
                    const Environment& environment, int free_port) {
  // With SIGKILL, mpirun could not take the ranks with it.
  Command command{.words = {}, .environment = config.variables(), .death_signal = SIGTERM};
  command.environment.insert(environment.begin(), environment.end());
  command.environment["ACCEL_RESTART_COUNT"] = "0";
  // A progress bar would fill log files with its redrawing, and cannot stand behind a prefix.
  const bool is_relayed = config.find("log_dir") != nullptr || config.text("tee") != "0";
  command.environment[terminal_variable] = is_relayed ? "0" : describe_terminal();
  if (placement.starter != Starter::None)
    command.environment[failure_token_variable] = make_failure_token();
  const char* wrapper = "run-rank";
  if (placement.starter == Starter::Mpirun) {
    add_mpirun(command, placement);
    wrapper = "stand-in";
  } else if (placement.starter == Starter::Own) {
    add_meeting_place(command.environment, config, placement, free_port);
    wrapper = "run-ranks";
  }

  command.words.insert(command.words.end(), {own_path(), wrapper});
  for (const char* id : {"num_cpu_threads_per_process", "enable_cpu_affinity", "log_dir", "tee",
                         "redirects", "role"}) {
    if (const Value* value = config.find(id)) {
      command.words.push_back(shield(fmt::format("--{}={}", id, value->text)));
    }
  }
  command.words.push_back(shield("--"));
  std::ranges::transform(program, std::back_inserter(command.words), shield);
  return command;
}

std::vector<std::string> unshield(Words words) {
  std::vector<std::string> result;
  for (const std::string& word : words) {
    std::string& plain = result.emplace_back();
    for (size_t index = 1; index < word.size(); ++index) {
      auto byte = static_cast<unsigned char>(word[index]);
      if (byte == '%' && index + 2 < word.size()) {
        std::from_chars(&word[index + 1], &word[index + 3], byte, 16);
        index += 2;
      }
      plain += static_cast<char>(byte);
    }
  }
  return result;
}

}  // namespace accel::detail
