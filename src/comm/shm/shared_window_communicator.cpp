#include "comm/shm/shared_window_communicator.hpp"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <map>

#include "base/integers.hpp"
#include "base/report.hpp"
#include "comm/shm/host_group.hpp"
#include "comm/shm/window_kernel.hpp"
#include "torch_internals/cpu_loops.hpp"

namespace accel::detail {
namespace {

constexpr int64_t page_bytes = 4096;
constexpr int64_t cache_line_bytes = 64;
// Tensors from outside a window pass through one of this size per rank.
constexpr int64_t scratch_bytes = int64_t{2} << 20;
// A block is still in the cache when its result is copied to the other ranks.
constexpr int64_t block_bytes = int64_t{128} << 10;
// What a rank posts at once in a stream. The others read it from the cache.
constexpr int64_t turn_bytes = int64_t{512} << 10;

class SharedWindowCommunicator final : public Communicator {
 public:
  struct Parts {
    std::shared_ptr<HostTransport> base;
    int host = 0;
    std::unique_ptr<HostGroup> local;
    std::shared_ptr<SharedSegment> scratch;
    /// A reduction is cut into as many lanes as the smallest host has ranks. Local rank i reduces
    /// lane i within its host, and then with local rank i of the other hosts.
    int lanes = 0;
    std::shared_ptr<HostTransport> across_hosts;
  };

  explicit SharedWindowCommunicator(Parts parts)
      : Communicator(parts.base->membership()), parts_(std::move(parts)) {}

  [[nodiscard]] std::string transport() const override {
    if (!spans_hosts()) return "shared windows";
    return fmt::format("shared windows within hosts, {} between them", parts_.base->transport());
  }
  [[nodiscard]] bool spans_hosts() const override { return parts_.across_hosts != nullptr; }
  [[nodiscard]] bool crosses_hosts_by_store() const override {
    return parts_.base->crosses_hosts_by_store();
  }
  [[nodiscard]] bool allows_threads() const override { return parts_.base->allows_threads(); }
  HostGroup* host_group() override { return parts_.local.get(); }

  void barrier() override { parts_.base->barrier(); }
  // Only the first rank of each host uses the network.
  Vote tally(Vote own) override {
    static_assert(sizeof own <= HostGroup::most_exchanged_bytes);
    HostGroup& local = *parts_.local;
    std::vector<Vote> votes(local.size());
    const auto exchange = [&] { local.exchange(votes.data(), &own, sizeof own); };
    local.transport().work_for(*parts_.base, exchange);
    for (const Vote& vote : std::span(votes).subspan(1)) votes[0].add(vote);
    if (!spans_hosts()) return votes[0];
    if (local.rank() == 0) {
      HostTransport& hosts = *parts_.across_hosts;
      hosts.work_for(*parts_.base, [&] { own = hosts.tally(votes[0]); });
    }
    local.transport().work_for(*parts_.base, exchange);
    return votes[0];
  }
  void broadcast(const at::Tensor& tensor, int root) override {
    parts_.base->broadcast(tensor, root);
  }
  void all_gather(const at::Tensor& whole, const at::Tensor& part) override {
    if (!spans_hosts() && part.nbytes() > 0 && part.nbytes() <= HostGroup::most_exchanged_bytes) {
      return parts_.local->exchange(whole.data_ptr(), part.data_ptr(), part.nbytes());
    }
    parts_.base->all_gather(whole, part);
  }
  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override {
    parts_.base->all_to_all(received, sent);
  }
  void stream(Pattern pattern, int64_t bytes, Fill fill, Take take) override {
    if (!spans_hosts() && !std::exchange(asked_for_mailboxes_, true)) {
      mailboxes_ = parts_.local->allocate(2 * turn_bytes * size());
    }
    if (!mailboxes_) return Communicator::stream(pattern, bytes, fill, take);
    const bool is_gather = pattern == Pattern::AllGather;
    const int64_t most = is_gather ? turn_bytes : turn_bytes / size() / 64 * 64;
    std::vector<at::Tensor> rows(size());
    for (int64_t begin = 0; begin < bytes; begin += most, ++turns_) {
      const Range chunk{.begin = begin, .end = std::min(bytes, begin + most)};
      // Mailboxes alternate. One is written again two barriers later, when all have read it.
      const auto row = [&](int64_t source, int64_t destination) {
        const int64_t mailbox = ((2 * source) + (turns_ % 2)) * turn_bytes;
        return at::from_blob(mailboxes_->data() + mailbox + (is_gather ? 0 : destination * most),
                             {chunk.size()}, at::kByte);
      };
      for (int other = 0; other < size(); ++other) {
        if ((other == rank()) == is_gather) fill(other, chunk, row(rank(), other));
        rows[other] = row(other, rank());
      }
      parts_.local->barrier();
      take(chunk, rows);
    }
  }
  void send(const at::Tensor& tensor, int destination) override {
    parts_.base->send(tensor, destination);
  }
  void receive(const at::Tensor& tensor, int source) override {
    parts_.base->receive(tensor, source);
  }
  void start_send(const at::Tensor& tensor, int destination) override {
    parts_.base->start_send(tensor, destination);
  }
  void finish_sends() override { parts_.base->finish_sends(); }
  [[nodiscard]] bool buffers_sends() const override { return parts_.base->buffers_sends(); }
  std::shared_ptr<Communicator> split(int color) override {
    return make_shared_window_communicator(parts_.base->split_transport(color), parts_.host);
  }

  void cancel() override {
    parts_.base->cancel();
    parts_.local->cancel();
    if (spans_hosts()) parts_.across_hosts->cancel();
  }

  at::Tensor allocate(int64_t count, at::ScalarType dtype) override {
    const auto bytes = count * static_cast<int64_t>(c10::elementSize(dtype));
    const int64_t stride = round_up(std::max<int64_t>(bytes, 1), page_bytes);
    const auto segment = parts_.local->allocate(stride * parts_.local->size());
    // All hosts must cut a reduction into the same pieces, so one host's shortage counts for all.
    if (parts_.base->all_reduce_number(segment ? 1 : 0, ReduceOp::Min) == 0) {
      shortage_(
          fmt::format("could not get {} MiB of shared memory per rank, so reductions take "
                      "an extra copy",
                      divide_up(stride, 1 << 20)));
      return Communicator::allocate(count, dtype);
    }
    std::erase_if(segments_, [](const auto& known) { return known.expired(); });
    segments_.push_back(segment);
    return segment->bytes().narrow(0, stride * parts_.local->rank(), bytes).view(dtype);
  }

  void all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    check_reducible(tensor, op);
    if (tensor.numel() == 0) return;
    if (const auto window = window_of(tensor)) return reduce_window(*window, tensor.numel(), op);
    const SharedWindow scratch = window_at(parts_.scratch->data(), scratch_bytes, tensor);
    std::byte* staged = scratch.at(parts_.local->rank(), 0);
    auto* data = static_cast<std::byte*>(tensor.data_ptr());
    const auto bytes = static_cast<int64_t>(tensor.nbytes());
    for (int64_t done = 0; done < bytes; done += scratch_bytes) {
      const int64_t piece = std::min(scratch_bytes, bytes - done);
      copy_bytes(staged, data + done, piece);
      reduce_window(scratch, piece / tensor.element_size(), op);
      copy_bytes(data + done, staged, piece);
    }
  }

 private:
  SharedWindow window_at(std::byte* first, int64_t stride, const at::Tensor& tensor) const {
    return {.first = first,
            .stride = stride,
            .parts = parts_.local->size(),
            .dtype = tensor.scalar_type()};
  }

  // The scratch memory, unless `allocate` has made a segment with this address.
  [[nodiscard]] std::shared_ptr<SharedSegment> segment_at(const std::byte* data) const {
    for (const auto& known : segments_) {
      auto segment = known.lock();
      if (segment && data >= segment->data() && data < segment->data() + segment->size())
        return segment;
    }
    return parts_.scratch;
  }

  [[nodiscard]] std::optional<SharedWindow> window_of(const at::Tensor& tensor) const {
    auto* data = static_cast<std::byte*>(tensor.data_ptr());
    const auto segment = segment_at(data);
    if (segment == parts_.scratch) return std::nullopt;
    const int64_t stride = segment->size() / parts_.local->size();
    return window_at(data - (stride * parts_.local->rank()), stride, tensor);
  }

  // Between the two barriers, only a lane's owner touches that lane of any part.
  void reduce_window(const SharedWindow& window, int64_t count, ReduceOp op) {
    HostGroup& local = *parts_.local;
    local.barrier();
    if (local.rank() < parts_.lanes) {
      const auto granule = cache_line_bytes / static_cast<int64_t>(c10::elementSize(window.dtype));
      reduce_lane(window, even_part(count, parts_.lanes, local.rank(), granule), op);
    }
    local.barrier();
  }

  void reduce_lane(const SharedWindow& window, Range lane, ReduceOp op) const {
    const int own = parts_.local->rank();
    const double factor = op == ReduceOp::Mean ? 1.0 / size() : 1.0;
    if (spans_hosts()) {
      for_each_range(lane, [&](Range part) { combine_parts(window, part, op, factor, own); });
      // A transfer that times out keeps its tensor, and so this memory.
      parts_.across_hosts->all_reduce(
          at::from_blob(
              window.at(own, lane.begin), {lane.size()},
              [kept = segment_at(window.first)](void*) {}, at::dtype(window.dtype)),
          op == ReduceOp::Mean ? ReduceOp::Sum : op);
      for_each_range(lane, [&](Range part) { spread_part(window, part, own); });
      return;
    }
    const auto step = block_bytes / static_cast<int64_t>(c10::elementSize(window.dtype));
    for_each_range(lane, [&](Range part) {
      for (int64_t begin = part.begin; begin < part.end; begin += step) {
        const Range block{.begin = begin, .end = std::min(part.end, begin + step)};
        combine_parts(window, block, op, factor, own);
        spread_part(window, block, own);
      }
    });
  }

  Parts parts_;
  std::vector<std::weak_ptr<SharedSegment>> segments_;
  OneTimeWarning shortage_;
  std::shared_ptr<SharedSegment> mailboxes_;
  bool asked_for_mailboxes_ = false;
  int64_t turns_ = 0;
};

}  // namespace

std::shared_ptr<Communicator> make_shared_window_communicator(std::shared_ptr<HostTransport> base,
                                                              int host) {
  std::map<int64_t, int> host_sizes;
  for (const int64_t other : base->all_gather_number(host)) ++host_sizes[other];
  if (std::ssize(host_sizes) == base->size()) return base;

  SharedWindowCommunicator::Parts parts;
  parts.host = host;
  parts.local = HostGroup::create(base->split_transport(host));
  if (parts.local) parts.scratch = parts.local->allocate(scratch_bytes * parts.local->size());
  if (base->all_reduce_number(parts.scratch ? 1 : 0, ReduceOp::Min) == 0) return base;

  parts.lanes = base->size();
  for (const auto& [other, size] : host_sizes) parts.lanes = std::min(parts.lanes, size);
  if (host_sizes.size() > 1) parts.across_hosts = base->split_transport(parts.local->rank());
  parts.base = std::move(base);
  return std::make_shared<SharedWindowCommunicator>(std::move(parts));
}

}  // namespace accel::detail
