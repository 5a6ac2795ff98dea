// accel run-rank: sets up one rank's process, relays its signals and output, and reports its end.
#include <unistd.h>

#include <set>

#include "base/machine.hpp"
#include "base/report.hpp"
#include "base/roll_call.hpp"
#include "base/sockets.hpp"
#include "base/variables.hpp"
#include "cli/failure_mark.hpp"
#include "cli/job_command.hpp"
#include "cli/rank_output.hpp"
#include "cli/standard_input.hpp"
#include "config/reading/flags.hpp"

namespace accel::detail {
namespace {

struct RankNumbers {
  int64_t rank = 0;
  int64_t ranks = 1;
  int64_t local_rank = 0;
  int64_t local_ranks = 1;
};

RankNumbers read_rank_numbers(const Environment& environment) {
  const auto read = [&](const char* name, int64_t fallback) {
    return integer_variable(environment, name).value_or(fallback);
  };
  const bool is_direct = environment.contains("ACCEL_RANKS");
  return {.rank = read(is_direct ? "ACCEL_RANK" : "OMPI_COMM_WORLD_RANK", 0),
          .ranks = read(is_direct ? "ACCEL_RANKS" : "OMPI_COMM_WORLD_SIZE", 1),
          .local_rank = read(is_direct ? "LOCAL_RANK" : "OMPI_COMM_WORLD_LOCAL_RANK", 0),
          .local_ranks = read(is_direct ? "LOCAL_WORLD_SIZE" : "OMPI_COMM_WORLD_LOCAL_SIZE", 1)};
}

void set_variables(Environment& environment, const Config& config, const RankNumbers& own) {
  // For scripts that were written for torchrun.
  environment["RANK"] = std::to_string(own.rank);
  environment["WORLD_SIZE"] = std::to_string(own.ranks);
  environment["LOCAL_RANK"] = std::to_string(own.local_rank);
  environment["LOCAL_WORLD_SIZE"] = std::to_string(own.local_ranks);

  if (const Value* threads = config.find("num_cpu_threads_per_process")) {
    environment["OMP_NUM_THREADS"] = environment["MKL_NUM_THREADS"] = threads->text;
  }
  const int64_t share = std::max<int64_t>(1, usable_cores() / own.local_ranks);
  environment.emplace("OMP_NUM_THREADS", std::to_string(share));
  // By default glibc hands large freed blocks back, so each step faults their pages in again.
  environment.emplace("GLIBC_TUNABLES",
                      "glibc.malloc.hugetlb=1:glibc.malloc.trim_threshold=100000000000:"
                      "glibc.malloc.mmap_threshold=33554432");
}

void report_failure(const RankNumbers& own, int status, const std::string& token) {
  write_all(STDERR_FILENO, fmt::format("accel: rank {} on {} {}\n", own.rank, host_name(),
                                       describe_ending(status)));
  if (!token.empty()) write_all(STDERR_FILENO, failure_mark(token, exit_code_of(status)));
}

int watch(Parent& parent, const RankNumbers& own, pid_t launcher, const std::string& token) {
  bool stopping = false;
  bool holds_stop = false;
  std::set<int> pending;
  for (;;) {
    const auto signal = parent.wait();
    if (const auto status = parent.status()) {
      if (*status != 0 && !stopping) report_failure(own, *status, token);
      return exit_code_of(*status);
    }
    if (!signal) continue;
    const auto number = static_cast<int>(signal->ssi_signo);
    if (is_order_to_abort(*signal, launcher)) return 128 + SIGKILL;
    // The program is in this process group, so it has had the terminal's signals itself.
    const bool typed = signal->ssi_code == SI_KERNEL;
    stopping = stopping || typed || number == stop_request;
    if (number == hold_stop_toggle) {
      holds_stop = !holds_stop;
    } else if (!typed) {
      pending.insert(number == stop_request ? SIGTERM : number);
    }
    std::erase_if(pending, [&](int held) {
      if (holds_stop && !parent.children_survive(held)) return false;
      parent.signal_children(held);
      return true;
    });
  }
}

}  // namespace

int run_rank_command(Words words) {
  const pid_t launcher = getppid();
  const Arguments arguments = parse_arguments(decode_words(words));
  const Config& config = arguments.config;
  Command command{.words = arguments.program, .environment = read_environment()};
  const RankNumbers own = read_rank_numbers(command.environment);
  if (own.ranks > 1) set_reporting_rank(static_cast<int>(own.rank));
  set_variables(command.environment, config, own);
  const std::string token = command.environment[failure_token_variable];
  command.environment.erase(failure_token_variable);
  if (config.is_true("enable_cpu_affinity")) bind_to_share(own.local_rank, own.local_ranks);

  std::array relays{make_relay(config, STDOUT_FILENO, own.rank, own.local_rank),
                    make_relay(config, STDERR_FILENO, own.rank, own.local_rank)};
  const File input = own.rank == 0 ? fetch_input(command.environment) : File();
  command.environment.erase(input_variable);
  command.streams = {input.get(), relays[0].writer.get(), relays[1].writer.get()};
  Pipe roll_call;
  command.environment[roll_call_variable] = roll_call_address(roll_call);
  Parent parent({command}, hold_stop_toggle);
  bool has_met_others = false;
  parent.read_from(std::move(roll_call.reader), [&](std::string_view answers) {
    for (size_t index = 0; index < answers.size(); ++index) {
      const std::string_view answer = answers.substr(index, 1);
      has_met_others = has_met_others || answer == has_connected;
      if (!token.empty()) write_all(STDERR_FILENO, note_mark(token, answer));
    }
  });
  for (Relay& relay : relays) {
    relay.writer = File();
    if (relay.reader) parent.read_from(std::move(relay.source), relay.reader);
  }
  const int code = watch(parent, own, launcher, token);
  if (code == 0 && !has_met_others && !token.empty()) {
    write_all(STDERR_FILENO, note_mark(token, fmt::format("rank {} on {}", own.rank, host_name())));
  }
  return code;
}

}  // namespace accel::detail
