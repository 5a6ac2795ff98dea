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
#include "base/variables.hpp"
#include "cli/built_in.hpp"
#include "cli/failure_mark.hpp"
#include "cli/forwarding.hpp"
#include "cli/standard_input.hpp"
#include "state/discovery.hpp"

namespace accel::detail {
namespace {

// mpirun acts on some words wherever they stand, such as ":" and "--mca", and drops empty ones and
// quotes. So each word travels behind a "+", with unusual characters in percent encoding.
std::string encode_word(std::string_view word) {
  constexpr std::string_view plain = "_-./=,";
  std::string result = "+";
  for (const char letter : word) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool is_plain = std::isalnum(byte) != 0 || plain.find(letter) != std::string_view::npos;
    result += is_plain ? std::string(1, letter) : fmt::format("%{:02X}", byte);
  }
  return result;
}

// The first entries of the loader's lists that preload loopback/bind.cpp. LD_PRELOAD cannot hold a
// path with a space, so the folder goes into the other.
Environment loopback_entries() {
  const auto library = (own_path().parent_path() / ACCEL_LOOPBACK).lexically_normal();
  return {{"LD_PRELOAD", library.filename()}, {"LD_LIBRARY_PATH", library.parent_path()}};
}

void confine_to_loopback(Environment& environment) {
  for (const auto& [name, entry] : loopback_entries()) {
    const std::string others = variable_or_empty(environment, name);
    environment[name] = others.empty() ? entry : fmt::format("{}:{}", entry, others);
  }
}

void add_mpirun(Command& command, const Placement& placement) {
  command.environment[input_variable] = fmt::format("accel-{}", make_failure_token());
  auto& words = command.words;
  words = {built_in_path(ACCEL_MPIEXEC),
           "--allow-run-as-root",
           "--oversubscribe",
           "--bind-to",
           "none",
           "-n",
           std::to_string(placement.ranks)};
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
    for (const std::string& name : forwarded_variables(command.environment)) {
      words.insert(words.end(), {"-x", name});
    }
  } else if (placement.machines > 1) {
    const int64_t each = divide_up(placement.ranks, placement.machines);
    words.insert(words.end(), {"--map-by", fmt::format("ppr:{}:node", each)});
  } else {
    // Keeps the job on this machine inside a larger allocation. Open MPI 5 reads the second name.
    set_default("ras", "^slurm");
    command.environment.emplace("PRTE_MCA_ras", "^slurm");
    confine_to_loopback(command.environment);
  }
  // mpirun's own srun must share the machines with the step that this launcher runs in.
  if (command.environment.contains("SLURM_JOB_ID")) command.environment["SLURM_OVERLAP"] = "1";
}

void add_store_variables(Environment& environment, const Config& config, const Placement& placement,
                         Words program, int free_port) {
  const bool is_local = placement.machines == 1;
  // Launchers on several machines can agree on a name only through what they were given.
  environment.emplace(job_id_variable,
                      is_local ? make_failure_token() : name_job(program, environment));
  environment["MASTER_ADDR"] =
      is_local ? std::string(loopback_address) : config.text("main_process_ip");
  environment["MASTER_PORT"] =
      is_local ? std::to_string(free_port) : config.text("main_process_port");
  environment["ACCEL_RANK"] = std::to_string(placement.own_ranks.begin);
  environment["ACCEL_RANKS"] = std::to_string(placement.ranks);
  environment["LOCAL_WORLD_SIZE"] = std::to_string(placement.own_ranks.size());
}

}  // namespace

std::filesystem::path own_path() { return std::filesystem::read_symlink("/proc/self/exe"); }

Command job_command(const Config& config, const Placement& placement, Words program,
                    const Environment& environment, int free_port) {
  // With SIGKILL, mpirun could not take the ranks with it.
  Command command{.words = {}, .environment = config.variables(), .death_signal = SIGTERM};
  command.environment.insert(environment.begin(), environment.end());
  forget_launchers(command.environment);
  command.environment["ACCEL_RESTART_COUNT"] = "0";
  if (placement.ranks > 1 && is_on_this_machine(placement)) {
    command.environment.emplace("NCCL_SOCKET_IFNAME", "lo");
  }
  // A progress bar would fill log files with its redrawing, and cannot stand behind a prefix.
  const bool is_relayed = config.find("log_dir") != nullptr || config.text("tee") != "0";
  command.environment[terminal_variable] = is_relayed ? "0" : describe_terminal();
  if (placement.starter != Starter::None)
    command.environment[failure_token_variable] = make_failure_token();
  if (placement.starter == Starter::Mpirun) {
    add_mpirun(command, placement);
  } else if (placement.starter == Starter::Own) {
    add_store_variables(command.environment, config, placement, program, free_port);
  }

  command.words.insert(command.words.end(),
                       {own_path(), placement.starter == Starter::None ? "run-rank" : "run-ranks"});
  for (const char* id : {"num_cpu_threads_per_process", "enable_cpu_affinity", "log_dir", "tee",
                         "redirects", "role"}) {
    if (const Value* value = config.find(id)) {
      command.words.push_back(encode_word(fmt::format("--{}={}", id, value->text)));
    }
  }
  command.words.push_back(encode_word("--"));
  std::ranges::transform(program, std::back_inserter(command.words), encode_word);
  return command;
}

bool is_on_this_machine(const Placement& placement) {
  return placement.machines == 1 && placement.hosts.empty();
}

void release_from_loopback(Environment& environment) {
  for (const auto& [name, entry] : loopback_entries()) {
    const auto found = environment.find(name);
    if (found == environment.end()) continue;
    // mpirun may have put its own folder in front.
    auto entries = split(found->second, ':');
    std::erase(entries, entry);
    found->second = fmt::to_string(fmt::join(entries, ":"));
    if (entries.empty()) environment.erase(found);
  }
}

std::vector<std::string> decode_words(Words words) {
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
