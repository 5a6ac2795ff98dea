#pragma once

#include <condition_variable>
#include <list>
#include <thread>

#include "tracking/mlflow_outbox.hpp"
#include "tracking/mlflow_run.hpp"
#include "tracking/mlflow_settings.hpp"

namespace accel::detail {

/// Empties outboxes into an MLflow server, on a thread of its own, and retries as MLflow's client
/// does. Its failures are warnings.
class MlflowSender {
 public:
  /// Throws in a build without libcurl.
  explicit MlflowSender(MlflowSettings settings);
  MlflowSender(const MlflowSender&) = delete;
  MlflowSender& operator=(const MlflowSender&) = delete;
  /// Does not wait for the server.
  ~MlflowSender();

  [[nodiscard]] const MlflowSettings& settings() const { return settings_; }
  /// For an outbox's header. Another run's outbox is sent only to the server that it was meant for.
  [[nodiscard]] std::string server_fingerprint() const;

  /// Sends it after what earlier jobs have left of the same run, and before what they have left of
  /// the project's other runs.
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
    bool may_pass = true;
    Seconds retry_after{};
  };

  void serve();
  void stop_thread(Seconds patience);
  /// Infinite until the thread is stopped.
  Seconds patience_left();
  [[nodiscard]] Seconds pause_after(const Failure& failure) const;
  /// Stops at the first failure, when the outbox is empty, or after `most_requests`.
  std::optional<Failure> deliver(Delivery& delivery, int64_t most_requests);
  std::optional<Failure> send_own();
  /// Returns false if there is no more of the project's other runs.
  bool send_some_of_others();

  MlflowSettings settings_;
  MlflowApi api_;
  /// Of the thread, and of `drain` once that has ended.
  std::list<Delivery> own_;
  std::unique_ptr<Delivery> other_;
  int64_t failures_in_a_row_ = 0;

  std::mutex mutex_;
  std::condition_variable stopping_;
  std::list<Delivery> added_;
  std::deque<std::filesystem::path> others_;
  bool has_looked_for_others_ = false;
  /// Set when the thread is to end.
  std::optional<Seconds> patience_;
  Clock::time_point last_progress_;
  std::thread thread_;
};

}  // namespace accel::detail
