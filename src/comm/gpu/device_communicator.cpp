#include "comm/gpu/device_communicator.hpp"

#include <ATen/ops/empty.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/report.hpp"
#include "comm/extremes.hpp"
#include "torch_internals/streams.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

class StagingCommunicator : public Communicator {
 public:
  explicit StagingCommunicator(std::shared_ptr<Communicator> host)
      : Communicator(host->membership()), host_(std::move(host)) {}

  [[nodiscard]] std::string transport() const override {
    return "host memory and " + host_->transport();
  }
  [[nodiscard]] bool spans_hosts() const override { return host_->spans_hosts(); }
  [[nodiscard]] bool allows_threads() const override { return host_->allows_threads(); }
  void cancel() override { host_->cancel(); }
  void barrier() override { host_->barrier(); }
  void stream(Pattern pattern, int64_t bytes, Fill fill, Take take) override {
    host_->stream(pattern, bytes, fill, take);
  }

  void all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    const auto staged = tensor.cpu();
    host_->all_reduce(staged, op);
    copy_to_device(tensor, staged);
  }
  void broadcast(const at::Tensor& tensor, int root) override {
    const auto staged = rank() == root ? tensor.cpu() : host_buffer_for(tensor);
    host_->broadcast(staged, root);
    if (rank() != root) copy_to_device(tensor, staged);
  }
  void all_gather(const at::Tensor& whole, const at::Tensor& part) override {
    const auto staged = host_buffer_for(whole);
    host_->all_gather(staged, part.cpu());
    copy_to_device(whole, staged);
  }
  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override {
    const auto staged = host_buffer_for(received);
    host_->all_to_all(staged, sent.cpu());
    copy_to_device(received, staged);
  }
  void send(const at::Tensor& tensor, int destination) override {
    host_->send(tensor.cpu(), destination);
  }
  void receive(const at::Tensor& tensor, int source) override {
    const auto staged = host_buffer_for(tensor);
    host_->receive(staged, source);
    copy_to_device(tensor, staged);
  }
  std::shared_ptr<Communicator> split(int color) override {
    return make_staging_communicator(host_->split(color));
  }

 protected:
  [[nodiscard]] Communicator& host() const { return *host_; }

 private:
  static at::Tensor host_buffer_for(const at::Tensor& tensor) {
    return tensor.is_cpu() ? tensor : at::empty(tensor.sizes(), tensor.scalar_type());
  }
  static void copy_to_device(const at::Tensor& tensor, const at::Tensor& staged) {
    if (!tensor.is_cpu()) untracked(tensor).copy_(staged);
  }

  std::shared_ptr<Communicator> host_;
};

// AVG divides before it adds, so a mean of 16-bit values cannot overflow.
c10d::ReduceOp backend_op(ReduceOp op) {
  using Op = c10d::ReduceOp;
  constexpr std::array ops{Op::SUM, Op::AVG, Op::MIN, Op::MAX};
  return ops.at(static_cast<size_t>(op));
}

// NCCL lacks some types, such as int16, but moving needs none.
at::Tensor as_bytes(const at::Tensor& tensor) { return untracked(tensor).view(-1).view(at::kByte); }

class BackendCommunicator final : public StagingCommunicator {
 public:
  BackendCommunicator(std::shared_ptr<Communicator> host_ranks, c10::Device device,
                      const Gpus& gpus, Store store)
      : StagingCommunicator(std::move(host_ranks)),
        device_(device),
        gpus_(gpus),
        store_(std::move(store)),
        // accel's own deadline should come first, since it can name the absent rank.
        backend_(gpus.connect({.store = store_under(store_, "backend"),
                               .rank = rank(),
                               .job_ranks = membership().job_ranks,
                               .device = device,
                               .timeout = as_milliseconds(watch().timeout() + Seconds(10))})) {}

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

  void all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    if (!carries(tensor)) return host().all_reduce(tensor, op);
    check_reducible(tensor, op);
    if (tensor.numel() == 0) return;
    if (is_floating_extreme(tensor, op)) return reduce_extreme(*this, tensor, op);
    const bool widens = tensor.scalar_type() == at::kShort;
    std::vector tensors{widens ? tensor.to(at::kInt) : untracked(tensor)};
    c10d::AllreduceOptions options;
    options.reduceOp = backend_op(op);
    follow(backend_->allreduce(tensors, options));
    if (widens) tensor.copy_(tensors[0]);
  }

  void average_rows(const at::Tensor& own, const at::Tensor& rows) override {
    if (!carries(rows)) return host().average_rows(own, rows);
    if (own.numel() == 0) return;
    at::Tensor output = own;
    at::Tensor input = rows.view(-1);
    c10d::ReduceScatterOptions options;
    options.reduceOp = backend_op(ReduceOp::Mean);
    follow(backend_->_reduce_scatter_base(output, input, options));
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    if (!carries(tensor)) return host().broadcast(tensor, root);
    if (tensor.numel() == 0) return;
    std::vector tensors{as_bytes(tensor)};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    follow(backend_->broadcast(tensors, options));
  }

  void all_gather(const at::Tensor& whole, const at::Tensor& part) override {
    if (!carries(part)) return host().all_gather(whole, part);
    if (part.numel() == 0) return;
    at::Tensor output = as_bytes(whole);
    at::Tensor input = as_bytes(part);
    follow(backend_->_allgather_base(output, input));
  }

  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override {
    if (!carries(sent)) return host().all_to_all(received, sent);
    if (sent.numel() == 0) return;
    at::Tensor output = as_bytes(received);
    at::Tensor input = as_bytes(sent);
    std::vector<int64_t> equal_parts;
    follow(backend_->alltoall_base(output, input, equal_parts, equal_parts));
  }

  // NCCL has no tags. It matches the messages of a pair by their order.
  void send(const at::Tensor& tensor, int destination) override {
    if (!carries(tensor)) return host().send(tensor, destination);
    if (tensor.numel() == 0) return;
    std::vector tensors{as_bytes(tensor)};
    follow(backend_->send(tensors, destination, /*tag=*/0));
  }

  void receive(const at::Tensor& tensor, int source) override {
    if (!carries(tensor)) return host().receive(tensor, source);
    if (tensor.numel() == 0) return;
    std::vector tensors{as_bytes(tensor)};
    follow(backend_->recv(tensors, source, /*tag=*/0));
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

  // ProcessGroupNCCL runs a kernel on a stream of its own, after what the current one has been
  // given. Without a time-out, wait() does not block the host: it makes the current stream wait in
  // turn, and only then lets go of the tensors. So the caller's stream order is all that counts.
  void follow(const c10::intrusive_ptr<c10d::Work>& work) {
    if (work) work->wait();
    if (!device_.is_cpu()) last_.emplace(mark(current_stream(device_)));
  }

  c10::Device device_;
  const Gpus& gpus_;
  Store store_;
  c10::intrusive_ptr<c10d::Backend> backend_;
  /// Follows the last kernel. Its `Work` would keep the output alive.
  std::optional<c10::Event> last_;
  int64_t splits_ = 0;
};

}  // namespace

std::shared_ptr<Communicator> make_backend_communicator(std::shared_ptr<Communicator> host,
                                                        c10::Device device, const Gpus& gpus,
                                                        const Store& store) {
  return std::make_shared<BackendCommunicator>(std::move(host), device, gpus, store);
}

std::shared_ptr<Communicator> make_staging_communicator(std::shared_ptr<Communicator> host) {
  return std::make_shared<StagingCommunicator>(std::move(host));
}

}  // namespace accel::detail
