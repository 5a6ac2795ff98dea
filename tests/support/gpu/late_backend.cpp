#include "support/gpu/late_backend.hpp"

#include <c10/core/StreamGuard.h>

#include "comm/extremes.hpp"
#include "comm/store/store_transport.hpp"
#include "support/gpu/simulated_gpu.hpp"
#include "torch_internals/streams.hpp"

namespace accel::tests {
namespace {

using Started = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<at::Tensor>;

class LateWork final : public c10d::Work {
 public:
  LateWork(std::optional<c10::Stream> stream, std::function<void()> work)
      : stream_(stream), work_(std::move(work)) {
    if (stream) detail::mark(detail::current_stream(stream->device())).block(*stream);
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    {
      const c10::OptionalStreamGuard on_own(stream_);
      work_();
    }
    if (stream_) detail::mark(*stream_).block(detail::current_stream(stream_->device()));
    return true;
  }

 private:
  std::optional<c10::Stream> stream_;
  std::function<void()> work_;
};

class LateBackend final : public c10d::Backend {
 public:
  explicit LateBackend(const detail::BackendRequest& request)
      : Backend(request.rank, static_cast<int>(request.job_ranks.size())),
        device_(request.device),
        ranks_(detail::make_store_transport(
            request.store, {.rank = request.rank,
                            .job_ranks = request.job_ranks,
                            .watch = std::make_shared<detail::Watch>(request.timeout)})) {
    if (!device_.is_cpu()) stream_ = detail::make_side_stream(device_);
  }

  // NOLINTNEXTLINE(*-const-return-type): as in the base class.
  [[nodiscard]] const std::string getBackendName() const override { return "late"; }

  Started allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    TORCH_CHECK(!detail::is_floating_extreme(tensors.at(0), op_of(options.reduceOp)),
                "NCCL would drop a NaN");
    return start("all_reduce" + name_of(options.reduceOp), tensors.at(0), tensors[0],
                 [this, op = op_of(options.reduceOp)](auto& output, auto&) {
                   ranks_->all_reduce(output, op);
                 });
  }
  Started _reduce_scatter_base(at::Tensor& own, at::Tensor& whole,
                               const c10d::ReduceScatterOptions& options) override {
    TORCH_CHECK(whole.numel() == own.numel() * getSize() && whole.dtype() == own.dtype());
    return start("reduce_scatter" + name_of(options.reduceOp), own, whole,
                 [this, op = op_of(options.reduceOp)](auto& output, auto& input) {
                   const auto rows = input.clone().view({getSize(), -1});
                   ranks_->all_reduce(rows, op);
                   output.copy_(rows[getRank()]);
                 });
  }
  Started broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return start("broadcast", tensors.at(0), tensors[0], [this, options](auto& output, auto&) {
      ranks_->broadcast(output, static_cast<int>(options.rootRank));
    });
  }
  Started _allgather_base(at::Tensor& whole, at::Tensor& part,
                          const c10d::AllgatherOptions& /*options*/) override {
    TORCH_CHECK(whole.numel() == part.numel() * getSize() && whole.dtype() == part.dtype());
    return start("all_gather", whole, part,
                 [this](auto& output, auto& input) { ranks_->all_gather(output, input); });
  }
  Started alltoall_base(at::Tensor& received, at::Tensor& sent, std::vector<int64_t>& /*sizes*/,
                        std::vector<int64_t>& /*sent_sizes*/,
                        const c10d::AllToAllOptions& /*options*/) override {
    TORCH_CHECK(sent.size(0) % getSize() == 0);
    return start("all_to_all", received, sent,
                 [this](auto& output, auto& input) { ranks_->all_to_all(output, input); });
  }
  Started send(Tensors& tensors, int destination, int /*tag*/) override {
    return start("send", tensors.at(0).new_empty({0}), tensors[0],
                 [this, destination](auto&, auto& input) { ranks_->send(input, destination); });
  }
  Started recv(Tensors& tensors, int source, int /*tag*/) override {
    return start("receive", tensors.at(0), tensors[0],
                 [this, source](auto& output, auto&) { ranks_->receive(output, source); });
  }
  void startCoalescing() override { is_grouping_ = true; }
  Started endCoalescing() override {
    is_grouping_ = false;
    return std::exchange(grouped_, {});
  }

 private:
  static std::string name_of(const c10d::ReduceOp& op) {
    return std::array{" SUM", " AVG", " MIN", " MAX"}.at(static_cast<size_t>(op_of(op)));
  }

  static detail::ReduceOp op_of(const c10d::ReduceOp& op) {
    using Op = c10d::ReduceOp;
    const std::map<Op::RedOpType, detail::ReduceOp> ops{{Op::SUM, detail::ReduceOp::Sum},
                                                        {Op::AVG, detail::ReduceOp::Mean},
                                                        {Op::MIN, detail::ReduceOp::Min},
                                                        {Op::MAX, detail::ReduceOp::Max}};
    return ops.at(op.op_);
  }

  Started start(std::string operation, const at::Tensor& output, const at::Tensor& input,
                std::function<void(const at::Tensor&, const at::Tensor&)> work) {
    for (const at::Tensor& tensor : {output, input}) {
      TORCH_CHECK(tensor.device() == device_ && tensor.is_contiguous() &&
                      tensor.scalar_type() != at::kShort && !tensor.is_complex(),
                  "NCCL would refuse this tensor");
    }
    if (on_launch) {
      on_launch({.group = ranks_->membership().job_ranks,
                 .backend = serial_,
                 .operation = std::move(operation),
                 .bytes = static_cast<int64_t>(std::max(output.nbytes(), input.nbytes())),
                 .stream = stream_ ? detail::current_stream(device_).id() : 0});
    }
    grouped_ = c10::make_intrusive<LateWork>(stream_, [output, input, work = std::move(work)] {
      constexpr std::string_view by = "a collective";
      work(reach(output, /*writes=*/true, by), reach(input, /*writes=*/false, by));
    });
    return is_grouping_ ? Started() : std::exchange(grouped_, {});
  }

  static inline int made_ = 0;
  int serial_ = made_++;
  c10::Device device_;
  std::optional<c10::Stream> stream_;
  std::shared_ptr<detail::Communicator> ranks_;
  bool is_grouping_ = false;
  Started grouped_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_late_backend(const detail::BackendRequest& request) {
  return c10::make_intrusive<LateBackend>(request);
}

}  // namespace accel::tests
