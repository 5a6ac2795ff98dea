// Tracing a C++ or TorchScript module. Its `forward` runs on every call, but its operators only
// return placeholders and join a graph, which runs when values are needed. So the graph always has
// the branches and the shapes of this very call, and none can be stale.
#pragma once

#include <c10/core/AutogradState.h>

#include "rewrite/rewrite.hpp"
#include "torch_internals/autograd.hpp"
#include "trace/trace.hpp"

namespace accel::detail {

/// What a `Recorder` works for.
class TraceClient {
 public:
  TraceClient() = default;
  TraceClient(const TraceClient&) = delete;
  TraceClient& operator=(const TraceClient&) = delete;
  virtual ~TraceClient() = default;

  /// Returns the graph's outputs. The graph may be empty.
  virtual Values run(Trace& trace) = 0;
  /// Whether to go on recording after an interruption.
  [[nodiscard]] virtual bool goes_on() const = 0;
  /// Whether `checkpoint()` regions are to be recorded. Otherwise the first one ends the recording.
  virtual bool takes_region() = 0;
};

/// Records this thread's operators that depend on the state. The others run at once.
class Recorder : Interceptor {
 public:
  struct Setup {
    const StateNames& state;
    ResultFormCache& forms;
    c10::DeviceType device;
    /// Whether random draws join the graph too, and so keep their order.
    bool records_draws;
  };

  Recorder(TraceClient& client, Setup setup);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() override;

  /// The one that is recording on this thread, or null.
  static Recorder* active();

  /// Runs the graph and ends the recording.
  void finish();
  /// Ends the recording, and returns the graph for `result` without running it.
  Trace take(const at::Tensor& result);

  /// Runs the graph so far. Nothing is recorded while the result lives.
  [[nodiscard]] std::shared_ptr<void> interrupt(std::string reason);
  /// Returns false, without calling `run`, if the region must be recomputed in the usual way.
  bool record_region(const std::function<void()>& run);

 private:
  struct Source;
  struct Pause;

  void handle(Operation& operation) override;
  void run_graph(std::optional<std::string> interruption);
  void start_graph();
  void stop();

  TraceClient& client_;
  Setup setup_;
  /// The thread's state in which graphs run.
  CallModes modes_;
  c10::AutogradState autograd_ = c10::AutogradState::get_tls_state();
  c10::impl::LocalDispatchKeySet keys_ = c10::impl::tls_local_dispatch_key_set();
  std::shared_ptr<const Rewrites> rewrites_ = RewriteScope::active();
  /// A rewrite acts when the graph runs, and not as well when it is recorded.
  std::optional<RewriteScope> without_rewrites_;
  AroundBackward backward_;
  Recorder* outer_;
  std::shared_ptr<ValueSource> source_;
  /// Null once the recording has ended.
  std::unique_ptr<TraceBuilder> builder_;
};

}  // namespace accel::detail
