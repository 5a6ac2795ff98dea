#include "comm/shared_window_communicator.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>

#include <algorithm>
#include <map>

#include "base/integers.hpp"
#include "base/report.hpp"
#include "comm/host_group.hpp"

namespace accel::detail {
namespace {

constexpr int64_t page_bytes = 4096;
constexpr int64_t cache_line_bytes = 64;
// Tensors from outside a window pass through one of this size per rank.
constexpr int64_t scratch_bytes = int64_t{2} << 20;
// Per thread, so that a block stays in the L2 cache from the first addition to the last copy.
constexpr int64_t block_bytes = int64_t{256} << 10;

// One stretch of memory per local rank, `stride` bytes apart.
struct Window {
  std::byte* first = nullptr;
  int64_t stride = 0;
  at::ScalarType dtype = at::kByte;

  [[nodiscard]] at::Tensor part(int rank, Range range) const {
    const auto offset = range.begin * static_cast<int64_t>(c10::elementSize(dtype));
    return at::from_blob(first + (rank * stride) + offset, {range.size()}, dtype);
  }
};

void combine(at::Tensor& result, const at::Tensor& operand, ReduceOp op) {
  if (op == ReduceOp::Min) {
    at::minimum_out(result, result, operand);
  } else if (op == ReduceOp::Max) {
    at::maximum_out(result, result, operand);
  } else {
    result.add_(operand);
  }
}

class SharedWindowCommunicator final : public Communicator {
 public:
  struct Parts {
    std::shared_ptr<MpiTransport> mpi;
    int host = 0;
    std::unique_ptr<HostGroup> local;
    std::shared_ptr<SharedSegment> scratch;
    /// A reduction is cut into as many lanes as the smallest host has ranks. Local rank i reduces
    /// lane i within its host, and then with local rank i of the other hosts.
    int lanes = 0;
    std::shared_ptr<Communicator> across_hosts;
  };

  explicit SharedWindowCommunicator(Parts parts)
      : Communicator(parts.mpi->rank(), parts.mpi->size()), parts_(std::move(parts)) {}

  [[nodiscard]] std::string transport() const override {
    return spans_hosts() ? "shared windows within hosts, MPI between them" : "shared windows";
  }
  [[nodiscard]] bool spans_hosts() const override { return parts_.across_hosts != nullptr; }
  [[nodiscard]] bool allows_threads() const override { return parts_.mpi->allows_threads(); }
  HostGroup* host_group() override { return parts_.local.get(); }

  void barrier() override { parts_.mpi->barrier(); }
  void broadcast(const at::Tensor& tensor, int root) override {
    parts_.mpi->broadcast(tensor, root);
  }
  void all_gather(const at::Tensor& whole, const at::Tensor& part) override {
    parts_.mpi->all_gather(whole, part);
  }
  void send(const at::Tensor& tensor, int destination) override {
    parts_.mpi->send(tensor, destination);
  }
  void receive(const at::Tensor& tensor, int source) override {
    parts_.mpi->receive(tensor, source);
  }
  std::shared_ptr<Communicator> split(int color) override {
    return make_shared_window_communicator(parts_.mpi->split_mpi(color), parts_.host);
  }

  void cancel() override {
    parts_.mpi->cancel();
    parts_.local->cancel();
    if (spans_hosts()) parts_.across_hosts->cancel();
  }

  at::Tensor allocate(int64_t count, at::ScalarType dtype) override {
    const auto bytes = count * static_cast<int64_t>(c10::elementSize(dtype));
    const int64_t stride = round_up(std::max<int64_t>(bytes, 1), page_bytes);
    const auto segment = parts_.local->allocate(stride * parts_.local->size());
    // All hosts must cut a reduction into the same pieces, so one host's shortage counts for all.
    if (parts_.mpi->all_reduce_number(segment ? 1 : 0, ReduceOp::Min) == 0) {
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
    const Window scratch{
        .first = parts_.scratch->data(), .stride = scratch_bytes, .dtype = tensor.scalar_type()};
    for (const auto& piece : tensor.view(-1).split(scratch_bytes / tensor.element_size())) {
      const auto staged = scratch.part(parts_.local->rank(), {.begin = 0, .end = piece.numel()});
      staged.copy_(piece);
      reduce_window(scratch, piece.numel(), op);
      piece.copy_(staged);
    }
  }

 private:
  [[nodiscard]] std::optional<Window> window_of(const at::Tensor& tensor) const {
    auto* data = static_cast<std::byte*>(tensor.data_ptr());
    for (const auto& known : segments_) {
      const auto segment = known.lock();
      if (!segment || data < segment->data() || data >= segment->data() + segment->size()) continue;
      const int64_t stride = segment->size() / parts_.local->size();
      return Window{.first = data - (stride * parts_.local->rank()),
                    .stride = stride,
                    .dtype = tensor.scalar_type()};
    }
    return std::nullopt;
  }

  void reduce_window(const Window& window, int64_t count, ReduceOp op) {
    HostGroup& local = *parts_.local;
    local.barrier();
    if (local.rank() < parts_.lanes) {
      const auto item_bytes = static_cast<int64_t>(c10::elementSize(window.dtype));
      const Range lane =
          even_part(count, parts_.lanes, local.rank(), cache_line_bytes / item_bytes);
      // The network prefers one large message to cache-sized ones.
      const int64_t block =
          spans_hosts() ? count : block_bytes * at::get_num_threads() / item_bytes;
      for (int64_t begin = lane.begin; begin < lane.end; begin += block) {
        reduce_block(window, {.begin = begin, .end = std::min(lane.end, begin + block)}, op);
      }
    }
    local.barrier();
  }

  // No other rank touches this range of any part between the two barriers.
  void reduce_block(const Window& window, Range range, ReduceOp op) const {
    const HostGroup& local = *parts_.local;
    std::vector<at::Tensor> parts;
    parts.reserve(local.size());
    for (int rank = 0; rank < local.size(); ++rank) parts.push_back(window.part(rank, range));

    // Additions go in rank order, so an element's sum does not depend on which lane it is in.
    // The first one commutes, which lets rank 1 work in its own memory as rank 0 does.
    if (local.rank() == 1) std::swap(parts[0], parts[1]);
    const bool narrow = parts[0].is_floating_point() && parts[0].element_size() == 2;
    at::Tensor result = narrow ? parts[0].to(at::kFloat) : parts[0];
    for (size_t index = 1; index < parts.size(); ++index) combine(result, parts[index], op);
    if (spans_hosts()) {
      parts_.across_hosts->all_reduce(result, op == ReduceOp::Mean ? ReduceOp::Sum : op);
    }
    if (op == ReduceOp::Mean) result.div_(size());
    for (const auto& part : parts) {
      if (!part.is_same(result)) part.copy_(result);
    }
  }

  Parts parts_;
  std::vector<std::weak_ptr<SharedSegment>> segments_;
  OneTimeWarning shortage_;
};

}  // namespace

std::shared_ptr<Communicator> make_shared_window_communicator(std::shared_ptr<MpiTransport> mpi,
                                                              int host) {
  std::map<int64_t, int> host_sizes;
  for (const int64_t other : mpi->all_gather_number(host)) ++host_sizes[other];
  if (std::ssize(host_sizes) == mpi->size()) return mpi;

  SharedWindowCommunicator::Parts parts;
  parts.host = host;
  parts.local = HostGroup::create(mpi->split(host), mpi->rank(), mpi->timeout());
  if (parts.local) parts.scratch = parts.local->allocate(scratch_bytes * parts.local->size());
  if (mpi->all_reduce_number(parts.scratch ? 1 : 0, ReduceOp::Min) == 0) return mpi;

  parts.lanes = mpi->size();
  for (const auto& [other, size] : host_sizes) parts.lanes = std::min(parts.lanes, size);
  if (host_sizes.size() > 1) parts.across_hosts = mpi->split(parts.local->rank());
  parts.mpi = std::move(mpi);
  return std::make_shared<SharedWindowCommunicator>(std::move(parts));
}

}  // namespace accel::detail
