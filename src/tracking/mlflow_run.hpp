#pragma once

#include <deque>
#include <set>

#include "formats/files.hpp"
#include "tracking/mlflow_api.hpp"

namespace accel::detail {

/// A run on the server, and the entries of an `MlflowOutbox` that are on their way into it.
///
/// The server can neither replace nor delete a value. So one that the run has already is not sent
/// again, and one that differs goes under "NAME.try2", "NAME.try3" and so on.
class MlflowRun {
 public:
  /// Finds or makes the run that an outbox's header names. What the server rejects will be kept in
  /// `rejects_folder`.
  MlflowRun(MlflowApi& api, const nlohmann::json& header, Path rejects_folder);

  /// Marks a run that had ended as running.
  void reopen();
  /// Queues an entry of the outbox. A damaged one is ignored.
  void queue(const nlohmann::json& entry);
  /// Sends one batch or file. Returns false if nothing is queued. If it throws, nothing is lost.
  bool send_some();

 private:
  /// A queue of tags, parameters or metrics. Each `key` is the program's name, not yet escaped.
  struct Items {
    const char* kind;
    int64_t largest_batch;
    int64_t batch = largest_batch;
    std::deque<nlohmann::json> queued{};
    std::set<std::string> rejected{};
  };

  /// The points that a metric had when the run was opened.
  struct History {
    int64_t last_step = 0;
    /// `values` holds the server's points from this step on.
    std::optional<int64_t> read_from{};
    std::multimap<int64_t, double> values{};
  };

  enum class Earlier : std::uint8_t { None, Same, Other };

  nlohmann::json find_or_make(const nlohmann::json& header);
  Earlier earlier_value(const Items& items, const std::string& key, const nlohmann::json& item);
  /// Gives the item the key under which it is sent. Returns null if the server has it already.
  nlohmann::json with_server_key(const Items& items, nlohmann::json item);
  std::multimap<int64_t, double> read_history(const std::string& key, int64_t first_step);
  nlohmann::json get_run(const std::string& id);
  void send_batch(Items& items);
  void reject_first(Items& items, const Rejected& error);
  void send_file();
  void store_rejected(const Path& name, std::string_view bytes);

  MlflowApi* api_;
  Path rejects_folder_;
  std::string id_;
  std::string artifact_uri_;
  bool is_running_ = false;
  std::map<std::string, std::string> earlier_params_;
  std::map<std::string, History> earlier_metrics_;
  std::set<std::string> ascii_only_;

  Items tags_{.kind = "tags", .largest_batch = 100};
  Items params_{.kind = "params", .largest_batch = 100};
  Items metrics_{.kind = "metrics", .largest_batch = 1000};
  std::deque<std::pair<std::string, std::string>> files_;
  /// The arguments of the call that ends the run, or null.
  nlohmann::json ending_;
  int failed_uploads_ = 0;
  OneTimeWarning about_files_;
  OneTimeWarning about_keeping_;
};

}  // namespace accel::detail
