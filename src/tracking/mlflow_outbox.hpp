#pragma once

#include <mutex>
#include <nlohmann/json.hpp>

#include "tracking/log_file.hpp"

namespace accel::detail {

/// One job's values that the MLflow server does not have yet, as a file of JSON lines in the run's
/// folder. It holds no credentials. One thread may add entries while another takes them.
///
/// The first line is the header: `version`, the fingerprint of the `server`, `experiment`,
/// `experiment_id`, `run`, `run_id`, `time`, `tags` and `params`. An entry has `metrics` with
/// `step` and `time`, or a `file` with its bytes in `hex`, or the `status` at the end with its
/// `time`.
///
/// A job locks its file, so a file that is not locked was left behind by a job that has ended.
class MlflowOutbox {
 public:
  static constexpr int version = 1;

  /// Entries wait in memory while the file cannot be written.
  MlflowOutbox(const Path& folder, nlohmann::json header);
  /// The outboxes in a run's folder, oldest first.
  static std::vector<Path> files_in(const Path& folder);
  /// Opens an ended job's outbox. Returns null if its job is running or its version differs.
  static std::shared_ptr<MlflowOutbox> left_behind(const Path& path);

  [[nodiscard]] const nlohmann::json& header() const { return header_; }
  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] bool was_left_behind() const { return was_left_behind_; }

  /// Throws if memory is full as well as the disk.
  void add(const nlohmann::json& entry);
  /// Writes the added entries to the file. Returns the error message, or "" on success.
  std::string save();
  /// Says that nothing more will be added.
  void close();

  /// Returns the next entries, if any, and marks those of the previous call as delivered.
  std::vector<nlohmann::json> take();
  /// Removes the file and returns true if the outbox is closed and fully delivered.
  bool remove_if_done();

 private:
  MlflowOutbox(std::unique_ptr<LogFile> file, nlohmann::json header, int64_t header_bytes);

  Path path_;
  nlohmann::json header_;
  bool was_left_behind_ = false;
  std::recursive_mutex mutex_;
  std::unique_ptr<LogFile> file_;
  WriteBuffer unwritten_;
  int64_t header_bytes_ = 0;
  int64_t taken_until_ = 0;
  bool is_closed_ = false;
};

}  // namespace accel::detail
