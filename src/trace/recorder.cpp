#include "trace/recorder.hpp"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <thread>

#include "base/report.hpp"

namespace accel::detail {
namespace {

thread_local Recorder* active_recorder = nullptr;

bool reads_only_metadata(std::string_view name) {
  static const std::set<std::string_view> names{"aten::size",
                                                "aten::stride",
                                                "aten::sym_size",
                                                "aten::sym_stride",
                                                "aten::sym_numel",
                                                "aten::is_same_size",
                                                "aten::result_type",
                                                "aten::is_floating_point",
                                                "aten::is_complex",
                                                "aten::is_signed",
                                                "aten::_assert_tensor_metadata",
                                                "aten::cudnn_is_acceptable",
                                                "aten::_use_cudnn_rnn_flatten_weight"};
  return names.contains(name);
}

}  // namespace

struct Recorder::Source final : ValueSource {
  explicit Source(Recorder& own) : recorder(own) {}

  void fill_placeholders() override {
    if (thread != std::this_thread::get_id())
      fail("a traced model's forward() cannot pass its tensors to another thread");
    static_cast<void>(recorder.interrupt("reads a tensor's memory"));
  }

  Recorder& recorder;
  std::thread::id thread = std::this_thread::get_id();
};

struct Recorder::Pause {
  explicit Pause(Recorder& recorder) : unseen(recorder), rewrites(recorder.rewrites_) {}
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;
  ~Pause() { active_recorder = before; }

  InterceptorPause unseen;
  RewriteScope rewrites;
  Recorder* before = std::exchange(active_recorder, nullptr);
};

Recorder::Recorder(TraceClient& client, Setup setup)
    : client_(client),
      setup_(setup),
      modes_(CallModes::current(setup.device)),
      backward_([this](c10::function_ref<void()> backward) {
        const auto pause = active() == this ? interrupt("calls autograd") : nullptr;
        backward();
      }),
      outer_(active_recorder) {
  without_rewrites_.emplace(Rewrites::none());
  start_graph();
  active_recorder = this;
}

Recorder::~Recorder() { active_recorder = outer_; }

Recorder* Recorder::active() {
  return active_recorder != nullptr && active_recorder->builder_ ? active_recorder : nullptr;
}

void Recorder::start_graph() {
  source_ = std::make_shared<Source>(*this);
  builder_ = std::make_unique<TraceBuilder>(setup_.state, setup_.forms, modes_, source_);
}

void Recorder::stop() {
  builder_.reset();
  without_rewrites_.reset();
}

void Recorder::run_graph(std::optional<std::string> interruption) {
  const auto builder = std::move(builder_);
  const auto source = std::move(source_);
  if (!builder) return;
  builder->end();
  builder->trace.interruption = std::move(interruption);
  {
    const c10::impl::ForceDispatchKeyGuard keys(keys_);
    const auto restore = c10::make_scope_exit(
        [now = c10::AutogradState::get_tls_state()] { c10::AutogradState::set_tls_state(now); });
    c10::AutogradState::set_tls_state(autograd_);
    const AutocastScope autocast(modes_.autocast);
    const Pause pause(*this);
    builder->fill(client_.run(builder->trace));
  }
  const bool goes_on = builder->trace.interruption.has_value() && client_.goes_on();
  goes_on ? start_graph() : stop();
}

void Recorder::finish() { run_graph(std::nullopt); }

Trace Recorder::take(const at::Tensor& result) {
  {
    const InterceptorPause unseen(*this);
    builder_->end_with(result);
  }
  Trace trace = std::move(builder_->trace);
  source_.reset();
  stop();
  return trace;
}

std::shared_ptr<void> Recorder::interrupt(std::string reason) {
  run_graph(std::move(reason));
  return std::make_shared<Pause>(*this);
}

bool Recorder::record_region(const std::function<void()>& run) {
  if (!client_.takes_region()) {
    finish();
    return false;
  }
  const std::weak_ptr<ValueSource> graph = source_;
  const size_t begin = builder_->trace.graph.nodes.size();
  run();
  if (!builder_) return true;
  Trace& trace = builder_->trace;
  const auto& [first, end] =
      trace.regions.emplace_back(graph.expired() ? 0 : begin, trace.graph.nodes.size());
  trace.signature += fmt::format("region {} {}", first, end);
  return true;
}

void Recorder::handle(Operation& operation) {
  if (!builder_) return operation.proceed();
  if (reads_only_metadata(operation.name())) return operation.pass_on();
  // torch::nn::MultiheadAttention asks this to find out whether it attends to its own input.
  if (const auto pair = operation.arguments(); operation.name() == "aten::equal") {
    const at::Tensor& one = pair[0].toTensor();
    const bool is_same = one.is_same(pair[1].toTensor());
    if (builder_->is_traced(one) && (is_same || one.sizes() != pair[1].toTensor().sizes()))
      return operation.answer(is_same);
  }
  const bool draws = operation.handle().hasTag(at::Tag::nondeterministic_seeded);
  bool is_traced = draws && setup_.records_draws && !builder_->trace.graph.nodes.empty();
  for (const c10::IValue& argument : operation.arguments()) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      is_traced = is_traced || builder_->is_traced(tensor);
    });
  }
  if (!is_traced && !builder_->must_follow(operation)) {
    if (!rewrites_ || !rewrites_->acts_on(operation.handle())) return operation.proceed();
    const Pause pause(*this);  // As for a BatchNorm of the input, which needs the other ranks.
    return operation.start_again();
  }
  const bool has_usual_mode = c10::InferenceMode::is_enabled() == autograd_.get_inference_mode();
  auto obstacle = has_usual_mode ? builder_->add(operation) : "changes InferenceMode";
  if (!obstacle) return;
  const auto pause = interrupt(std::move(*obstacle));
  operation.start_again();  // Now through the rewrites.
}

}  // namespace accel::detail
