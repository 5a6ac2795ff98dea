#pragma once

#include <mutex>
#include <nlohmann/json.hpp>

#include "tracking/log_file.hpp"

namespace accel::detail {

/// What an MLflow server has yet to get of one job's run, as a file of JSON lines in the run's
/// folder. It holds no credentials. One thread may add entries while another takes them.
///
/// The first line is the header: `version`, the fingerprint of the `server`, `experiment`,
/// `experiment_id`, `run`, `run_id`, `time`, `tags` and `params`. An entry has `metrics` with
/// `step` and `time`, or a `file` with its bytes in `hex`, or the `status` at the end with its
/// `time`.
///
/// The file is locked while its job lives, so one that is free was left behind.
class MlflowOutbox {
 public:
  static constexpr int version = 1;

  /// If the disk takes no file, the entries wait in memory.
  MlflowOutbox(const std::filesystem::path& folder, nlohmann::json header);
  /// The outboxes in a run's folder, oldest first.
  static std::vector<std::filesystem::path> files_in(const std::filesystem::path& folder);
  /// A closed outbox. Null if its job lives, or it is of another version.
  static std::shared_ptr<MlflowOutbox> left_behind(const std::filesystem::path& path);

  [[nodiscard]] const nlohmann::json& header() const { return header_; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] bool was_left_behind() const { return was_left_behind_; }

  /// Throws if memory is full as well as the disk.
  void add(const nlohmann::json& entry);
  /// Writes what was added. Returns why it could not, or nothing.
  std::string save();
  /// Says that nothing more will be added.
  void close();

  /// The next entries, if there are any. Those of the last call count as delivered.
  std::vector<nlohmann::json> take();
  /// If it is closed and all is delivered, removes the file and returns true.
  bool remove_if_done();

 private:
  MlflowOutbox(std::unique_ptr<LogFile> file, nlohmann::json header, int64_t header_bytes);

  std::filesystem::path path_;
  nlohmann::json header_;
  bool was_left_behind_ = false;
  std::recursive_mutex mutex_;
  std::unique_ptr<LogFile> file_;
  Unwritten unwritten_;
  int64_t header_bytes_ = 0;
  int64_t taken_until_ = 0;
  bool is_closed_ = false;
};

}  // namespace accel::detail
