#pragma once

#include <condition_variable>
#include <list>
#include <thread>

#include "tracking/mlflow_outbox.hpp"
#include "tracking/mlflow_run.hpp"
#include "tracking/mlflow_settings.hpp"

namespace accel::detail {

/// Uploads outboxes to an MLflow server on a thread of its own, and retries as MLflow's client
/// does. It reports failures as warnings.
class MlflowSender {
 public:
  /// Throws in a build without libcurl.
  explicit MlflowSender(MlflowSettings settings);
  MlflowSender(const MlflowSender&) = delete;
  MlflowSender& operator=(const MlflowSender&) = delete;
  /// Does not wait for the server.
  ~MlflowSender();

  [[nodiscard]] const MlflowSettings& settings() const { return settings_; }
  /// Identifies the server in an outbox's header. Other runs' outboxes are sent only if it matches.
  [[nodiscard]] std::string server_fingerprint() const;

  /// Queues an outbox behind those that earlier jobs left of the same run, and ahead of those that
  /// they left of the project's other runs.
  void add(const std::shared_ptr<MlflowOutbox>& outbox);
  /// Ends the thread, and sends the rest for as long as the server takes it. What is then left
  /// stays on the disk, with a warning. It may be called again after another `add`.
  void drain(RunStatus status);

 private:
  using Clock = std::chrono::steady_clock;

  struct Delivery {
    std::shared_ptr<MlflowOutbox> outbox;
    std::unique_ptr<MlflowRun> run{};
    bool is_done = false;
  };

  struct Failure {
    std::string reason;
    bool is_transient = true;
    Seconds retry_after{};
  };

  void serve();
  void stop_thread(Seconds patience);
  /// How much longer to wait for the server. It is infinite until `stop_thread` is called.
  Seconds patience_left();
  [[nodiscard]] Seconds pause_after(const Failure& failure) const;
  /// Stops at the first failure, when the outbox is empty, or after `most_requests`.
  std::optional<Failure> deliver(Delivery& delivery, int64_t most_requests);
  std::optional<Failure> send_own();
  /// Sends a few batches of the project's other runs. Returns false if none can be sent now.
  bool send_some_of_others();

  MlflowSettings settings_;
  MlflowApi api_;
  /// These three belong to the thread, and to `drain` once the thread has ended.
  std::list<Delivery> own_;
  std::unique_ptr<Delivery> other_;
  int64_t failures_in_a_row_ = 0;

  std::mutex mutex_;
  std::condition_variable stopping_;
  std::list<Delivery> added_;
  std::deque<Path> others_;
  bool has_looked_for_others_ = false;
  /// Set when the thread is to end.
  std::optional<Seconds> patience_;
  Clock::time_point last_progress_;
  std::thread thread_;
};

}  // namespace accel::detail
