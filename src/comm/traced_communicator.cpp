#include "comm/traced_communicator.hpp"

#include "torch_internals/profiler.hpp"

namespace accel::detail {
namespace {

class TracedCommunicator final : public Communicator {
 public:
  explicit TracedCommunicator(std::shared_ptr<Communicator> inner)
      : Communicator(inner->membership()), inner_(std::move(inner)) {}

  [[nodiscard]] std::string transport() const override { return inner_->transport(); }
  [[nodiscard]] bool spans_hosts() const override { return inner_->spans_hosts(); }
  [[nodiscard]] bool crosses_hosts_by_store() const override {
    return inner_->crosses_hosts_by_store();
  }
  [[nodiscard]] bool queues_work() const override { return inner_->queues_work(); }
  [[nodiscard]] bool allows_threads() const override { return inner_->allows_threads(); }
  [[nodiscard]] bool buffers_sends() const override { return inner_->buffers_sends(); }
  HostGroup* host_group() override { return inner_->host_group(); }
  void cancel() override { inner_->cancel(); }
  at::Tensor allocate(int64_t count, at::ScalarType dtype) override {
    return inner_->allocate(count, dtype);
  }
  std::shared_ptr<Communicator> split(int color) override {
    return make_traced_communicator(inner_->split(color));
  }
  std::shared_ptr<Communicator> split_for_host(int color) override {
    return make_traced_communicator(inner_->split_for_host(color));
  }

  void barrier() override { traced("barrier")->barrier(); }
  Vote tally(Vote own) override { return traced("agreement")->tally(own); }
  void all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    traced("all_reduce")->all_reduce(tensor, op);
  }
  void average_rows(const at::Tensor& own, const at::Tensor& rows) override {
    traced("reduce_scatter")->average_rows(own, rows);
  }
  void broadcast(const at::Tensor& tensor, int root) override {
    traced("broadcast")->broadcast(tensor, root);
  }
  void all_gather(const at::Tensor& whole, const at::Tensor& part) override {
    traced("all_gather")->all_gather(whole, part);
  }
  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override {
    traced("all_to_all")->all_to_all(received, sent);
  }
  void stream(Pattern pattern, int64_t bytes, Fill fill, Take take) override {
    traced(pattern == Pattern::AllGather ? "all_gather" : "all_to_all")
        ->stream(pattern, bytes, fill, take);
  }
  void send(const at::Tensor& tensor, int destination) override {
    traced("send")->send(tensor, destination);
  }
  void start_send(const at::Tensor& tensor, int destination) override {
    traced("send")->start_send(tensor, destination);
  }
  void finish_sends() override { traced("finish_sends")->finish_sends(); }
  void receive(const at::Tensor& tensor, int source) override {
    traced("receive")->receive(tensor, source);
  }

 private:
  // A temporary, whose span lasts to the end of the statement that calls through it.
  struct Call {
    Span span;
    Communicator* inner;
    Communicator* operator->() const { return inner; }
  };
  [[nodiscard]] Call traced(std::string_view name) const {
    return {.span = {Phase::Communication, name}, .inner = inner_.get()};
  }

  std::shared_ptr<Communicator> inner_;
};

}  // namespace

std::shared_ptr<Communicator> make_traced_communicator(std::shared_ptr<Communicator> ranks) {
  return std::make_shared<TracedCommunicator>(std::move(ranks));
}

}  // namespace accel::detail
