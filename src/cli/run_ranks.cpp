// accel run-ranks: does mpirun's work for one machine's ranks, which then meet in a store.
#include <fcntl.h>

#include <cstdlib>

#include "base/text.hpp"
#include "cli/job_command.hpp"
#include "cli/parent.hpp"
#include "state/discovery.hpp"

namespace accel::detail {
namespace {

// The ranks can do without it, so it is empty if it cannot be made.
class JobFolder {
 public:
  JobFolder() {
    std::error_code error;
    path_ = std::filesystem::temp_directory_path(error) / "accel-XXXXXX";
    if (error || mkdtemp(path_.data()) == nullptr) path_.clear();
  }
  JobFolder(const JobFolder&) = delete;
  JobFolder& operator=(const JobFolder&) = delete;
  ~JobFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace

int run_ranks_command(Words words) {
  const JobFolder folder;
  Environment environment = read_environment();
  environment[job_folder_variable] = folder.path();
  const int64_t first = parse_integer(environment.at("ACCEL_RANK")).value_or(0);
  const int64_t count = parse_integer(environment.at("LOCAL_WORLD_SIZE")).value_or(1);
  const File nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  std::vector<Command> commands;
  for (int64_t local_rank = 0; local_rank < count; ++local_rank) {
    Command& command = commands.emplace_back(Command{
        .words = {own_path(), "run-rank"}, .environment = environment, .death_signal = SIGTERM});
    command.words.insert(command.words.end(), words.begin(), words.end());
    command.environment["ACCEL_RANK"] = std::to_string(first + local_rank);
    command.environment["LOCAL_RANK"] = std::to_string(local_rank);
    if (local_rank > 0) command.streams[0] = nothing.get();
  }
  Parent parent(commands);
  for (;;) {
    const auto signal = parent.wait();
    if (const auto status = parent.status()) {
      report_killed_helper(commands[0], *status);
      return exit_code_of(*status);
    }
    if (!signal) continue;
    if (signal->ssi_signo == SIGTERM) return 128 + SIGKILL;
    parent.signal_children(static_cast<int>(signal->ssi_signo));
  }
}

}  // namespace accel::detail
