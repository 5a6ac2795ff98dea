// An Error that nothing catches is a message for the user, and no crash. So it is printed without a
// backtrace or a core dump, and only by the first of a machine's ranks that throws it.
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <exception>
#include <thread>

#include "base/fingerprint.hpp"
#include "base/process.hpp"
#include "base/report.hpp"
#include "base/variables.hpp"
#include "comm/communicator.hpp"
#include "state/discovery.hpp"

namespace accel::detail {
namespace {

bool another_rank_reports(const Error& error) {
  std::string_view message = without_label(error.what());
  // Its first line names this rank's own call, and the rest lists those of all ranks.
  if (dynamic_cast<const Mismatch*>(&error) != nullptr)
    message.remove_prefix(std::min(message.find('\n'), message.size()));
  const Environment environment = read_environment();
  std::string folder = variable_or_empty(environment, job_folder_variable);
  if (environment.contains("OMPI_COMM_WORLD_RANK")) {
    folder = variable_or_empty(environment, "PMIX_SERVER_TMPDIR");  // mpirun removes it.
  }
  if (folder.empty()) return false;
  const std::string job = variable_or_empty(environment, "PMIX_NAMESPACE");
  const std::string path =
      fmt::format("{}/accel-error{}", folder, text_fingerprint(job + std::string(message)));
  return mkdir(path.c_str(), 0700) != 0 && errno == EEXIST;
}

void report_uncaught_error();

// Set when the library is loaded, so that a handler of the program's own replaces it.
const std::terminate_handler earlier_terminate = std::set_terminate(report_uncaught_error);

void report_uncaught_error() {
  try {
    if (const auto thrown = std::current_exception()) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (ftrylockfile(stdout) == 0) std::fflush(stdout);
    if (another_rank_reports(error)) {
      // This rank's exit ends the job, which must not happen before the other has printed.
      std::this_thread::sleep_for(std::chrono::seconds(1));
    } else {
      write_all(STDERR_FILENO, std::string(error.what()) + '\n');
    }
    std::_Exit(1);
  } catch (...) {  // NOLINT(*-empty-catch): the earlier handler reports it.
  }
  earlier_terminate();
}

}  // namespace
}  // namespace accel::detail
