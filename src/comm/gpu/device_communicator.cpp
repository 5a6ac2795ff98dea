#include "comm/gpu/device_communicator.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/report.hpp"
#include "comm/extremes.hpp"
#include "comm/gpu/staging_communicator.hpp"
#include "torch_internals/streams.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// Tensors in host memory from this size on avoid the store. They pass through the GPU in pieces.
constexpr size_t least_relayed_bytes = size_t{64} << 10;
constexpr int64_t relay_bytes = int64_t{4} << 20;

c10d::ReduceOp backend_op(ReduceOp op) {
  using Op = c10d::ReduceOp;
  constexpr std::array ops{Op::SUM, Op::AVG, Op::MIN, Op::MAX};
  return ops.at(static_cast<size_t>(op));
}

// NCCL lacks some types, such as int16, but moving needs none.
at::Tensor as_bytes(const at::Tensor& tensor) { return untracked(tensor).view(-1).view(at::kByte); }

at::Tensor as_rows(const at::Tensor& tensor, int rows) { return as_bytes(tensor).view({rows, -1}); }

class BackendCommunicator final : public StagingCommunicator {
 public:
  BackendCommunicator(std::shared_ptr<Communicator> host_ranks, c10::Device device,
                      const Gpus& gpus, Store store)
      : StagingCommunicator(std::move(host_ranks)),
        device_(device),
        gpus_(gpus),
        store_(std::move(store)) {
    watch().note("the connecting of the GPUs (check NCCL_SOCKET_IFNAME and set NCCL_DEBUG=INFO)");
    watch().guard([&] {
      // accel's own deadline should come first, since it can name the absent rank.
      backend_ = gpus.connect({.store = store_under(store_, "backend"),
                               .rank = rank(),
                               .job_ranks = membership().job_ranks,
                               .device = device,
                               .timeout = as_milliseconds(watch().timeout() + Seconds(10))});
    });
    if (device.is_cpu()) return;
    const auto bytes = at::dtype(at::kByte).device(device);
    if (host().crosses_hosts_by_store()) relay_ = at::empty({2, relay_bytes}, bytes);
    // NCCL connects, and takes its memory, in the first collective. Later that memory may be gone.
    if (size() == 1) return;
    const auto one = at::zeros({1}, bytes);
    BackendCommunicator::all_reduce(one, ReduceOp::Sum);
    watch().guard([&] { current_stream(device).synchronize(); });
  }

  // shutdown() waits for every kernel, and one whose peer has failed never ends. abort() does not
  // wait, so it would drop what a sound job's last kernel has yet to send.
  ~BackendCommunicator() override {
    try {
      const auto is_idle = [&] { return !last_ || last_->query(); };
      if (std::uncaught_exceptions() == 0 && !watch().has_given_up() &&
          poll_until(is_idle, watch().timeout())) {
        backend_->shutdown();
      } else {
        backend_->abort();
      }
    } catch (const std::exception& error) {
      warn(fmt::format("could not close the connection between GPUs: {}", error.what()));
    }
  }

  [[nodiscard]] std::string transport() const override {
    return fmt::format("{}, with {} for host memory", backend_->getBackendName(),
                       host().transport());
  }
  [[nodiscard]] bool queues_work() const override { return true; }

  // Gradients are copied into it and out of it.
  at::Tensor allocate(int64_t count, at::ScalarType dtype) override {
    const auto bytes = count * static_cast<int64_t>(c10::elementSize(dtype));
    return host_memory_for(device_, bytes).view(dtype).zero_();
  }

  void all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    check_reducible(tensor, op);
    if (relays(tensor)) {
      const auto row = untracked(tensor).view({1, -1});
      return relay(row, row,
                   [&](auto& output, auto& input) { all_reduce(output.copy_(input), op); });
    }
    if (!carries(tensor)) return host().all_reduce(tensor, op);
    if (tensor.numel() == 0) return;
    if (is_floating_extreme(tensor, op)) return reduce_extreme(*this, tensor, op);
    const bool widens = tensor.scalar_type() == at::kShort;
    std::vector tensors{widens ? tensor.to(at::kInt) : untracked(tensor)};
    // A switch can add for NCCL (NVLS), but not average. To divide first keeps fp16 from
    // overflowing.
    if (op == ReduceOp::Mean) tensors[0].div_(size());
    c10d::AllreduceOptions options;
    options.reduceOp = backend_op(op == ReduceOp::Mean ? ReduceOp::Sum : op);
    launch([&] { return backend_->allreduce(tensors, options); });
    if (widens) tensor.copy_(tensors[0]);
  }

  void average_rows(const at::Tensor& own, const at::Tensor& rows) override {
    if (!carries(rows)) return Communicator::average_rows(own, rows);
    if (own.numel() == 0) return;
    at::Tensor output = own;
    at::Tensor input = rows.view(-1);
    c10d::ReduceScatterOptions options;
    options.reduceOp = backend_op(ReduceOp::Mean);
    launch([&] { return backend_->_reduce_scatter_base(output, input, options); });
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    if (relays(tensor)) {
      const auto row = as_rows(tensor, 1);
      return rank() == root ? relay({}, row, [&](auto&, auto& input) { broadcast(input, root); })
                            : relay(row, {}, [&](auto& output, auto&) { broadcast(output, root); });
    }
    if (!carries(tensor)) return host().broadcast(tensor, root);
    if (tensor.numel() == 0) return;
    std::vector tensors{as_bytes(tensor)};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    launch([&] { return backend_->broadcast(tensors, options); });
  }

  void all_gather(const at::Tensor& whole, const at::Tensor& part) override {
    if (relays(whole)) {
      return relay(as_rows(whole, size()), as_rows(part, 1),
                   [&](auto& output, auto& input) { all_gather(output, input); });
    }
    if (!carries(part)) return host().all_gather(whole, part);
    if (part.numel() == 0) return;
    at::Tensor output = as_bytes(whole);
    at::Tensor input = as_bytes(part);
    launch([&] { return backend_->_allgather_base(output, input); });
  }

  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override {
    if (relays(sent)) {
      return relay(as_rows(received, size()), as_rows(sent, size()),
                   [&](auto& output, auto& input) { all_to_all(output, input); });
    }
    if (!carries(sent)) return host().all_to_all(received, sent);
    if (sent.numel() == 0) return;
    at::Tensor output = as_bytes(received);
    at::Tensor input = as_bytes(sent);
    std::vector<int64_t> equal_parts;
    launch([&] { return backend_->alltoall_base(output, input, equal_parts, equal_parts); });
  }

  void stream(Pattern pattern, int64_t bytes, Fill fill, Take take) override {
    // NOLINTNEXTLINE(*-parent-virtual-call): the general form, which goes through the relay.
    relay_.defined() ? Communicator::stream(pattern, bytes, fill, take)
                     : host().stream(pattern, bytes, fill, take);
  }

  // NCCL has no tags. It matches the messages of a pair by their order.
  void send(const at::Tensor& tensor, int destination) override {
    if (relays(tensor))
      return relay({}, as_rows(tensor, 1), [&](auto&, auto& input) { send(input, destination); });
    if (!carries(tensor)) return host().send(tensor, destination);
    if (tensor.numel() == 0) return;
    std::vector tensors{as_bytes(tensor)};
    launch_in_group([&] { backend_->send(tensors, destination, /*tag=*/0); });
  }

  void receive(const at::Tensor& tensor, int source) override {
    if (relays(tensor))
      return relay(as_rows(tensor, 1), {}, [&](auto& output, auto&) { receive(output, source); });
    if (!carries(tensor)) return host().receive(tensor, source);
    if (tensor.numel() == 0) return;
    std::vector tensors{as_bytes(tensor)};
    launch_in_group([&] { backend_->recv(tensors, source, /*tag=*/0); });
  }

  // Backend::split needs NCCL's communicator to exist already, so each group makes its own.
  std::shared_ptr<Communicator> split(int color) override {
    return make_backend_communicator(host().split(color), device_, gpus_,
                                     store_under(store_, fmt::format("{}.{}", splits_++, color)));
  }

 private:
  [[nodiscard]] bool carries(const at::Tensor& tensor) const {
    if (tensor.device() == device_) return true;
    if (tensor.is_cpu()) return false;
    fail("cannot send {} from {}, since this rank's device is {}", describe(tensor),
         tensor.device().str(), device_.str());
  }

  [[nodiscard]] bool relays(const at::Tensor& tensor) const {
    return relay_.defined() && tensor.is_cpu() && tensor.nbytes() >= least_relayed_bytes;
  }

  // Runs `work(output, input)` on the GPU for a few columns at a time of two matrices in host
  // memory, either of which may be undefined.
  void relay(const at::Tensor& output, const at::Tensor& input,
             c10::function_ref<void(const at::Tensor&, const at::Tensor&)> work) {
    const at::Tensor& larger = output.defined() ? output : input;
    const int64_t most = relay_bytes / larger.element_size() / larger.size(0);
    for (int64_t begin = 0; begin < larger.size(1); begin += most) {
      const int64_t count = std::min(most, larger.size(1) - begin);
      const auto on_gpu = [&](const at::Tensor& matrix, int64_t slot) {
        if (!matrix.defined()) return matrix;
        const int64_t rows = matrix.size(0);
        return relay_[slot]
            .view(matrix.scalar_type())
            .narrow(0, 0, rows * count)
            .view({rows, count});
      };
      const at::Tensor sent = on_gpu(input, 0);
      const at::Tensor received = on_gpu(output, 1);
      // A copy waits for the other ranks, since it follows their kernel.
      watch().guard([&] {
        if (input.defined()) sent.copy_(input.narrow(1, begin, count));
        work(received, sent);
        if (output.defined()) output.narrow(1, begin, count).copy_(received);
      });
    }
  }

  // ProcessGroupNCCL runs a kernel on a stream of its own, after what the current one has been
  // given. Without a time-out, wait() does not block the host: it makes the current stream wait in
  // turn, and only then lets go of the tensors. So the caller's stream order is all that counts.
  //
  // A launch may open connections, for which NCCL has no time-out.
  void launch(c10::function_ref<c10::intrusive_ptr<c10d::Work>()> start) {
    watch().guard([&] {
      if (const auto work = start()) work->wait();
    });
    if (!device_.is_cpu()) last_.emplace(mark(current_stream(device_)));
  }

  // Outside a group, each pair of ranks gets an NCCL communicator of its own, with its memory and a
  // warning. A rank that sends batches to all others would have hundreds.
  void launch_in_group(c10::function_ref<void()> start) {
    launch([&] {
      backend_->startCoalescing();
      start();
      return backend_->endCoalescing();
    });
  }

  c10::Device device_;
  const Gpus& gpus_;
  Store store_;
  c10::intrusive_ptr<c10d::Backend> backend_;
  /// Follows the last kernel. Its `Work` would keep the output alive.
  std::optional<c10::Event> last_;
  int64_t splits_ = 0;
  /// Two rows of bytes on the GPU, if large tensors in host memory pass through it.
  at::Tensor relay_;
};

}  // namespace

std::shared_ptr<Communicator> make_backend_communicator(std::shared_ptr<Communicator> host,
                                                        c10::Device device, const Gpus& gpus,
                                                        const Store& store) {
  return std::make_shared<BackendCommunicator>(std::move(host), device, gpus, store);
}

}  // namespace accel::detail
