#include <ATen/Functions.h>
#include <mpi.h>

#include <array>

#include "base/report.hpp"
#include "comm/extremes.hpp"
#include "comm/mpi/connection.hpp"
#include "comm/mpi/mpi_board.hpp"
#include "comm/shm/window_kernel.hpp"

namespace accel::detail {
namespace {

// MPI counts in int, so larger tensors go in pieces.
constexpr int64_t most_per_call = int64_t{1} << 30;
// Up to this size a collective is started without blocking, which gives it a deadline. Open MPI's
// non-blocking collectives are half as fast on large messages, so within a host those block, after
// a barrier, and under the watch's guard. They spin, which between hosts would take a core from the
// backward that they overlap. There ranks exchange messages in pairs.
constexpr size_t most_bytes_without_blocking = 4096;

void check(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail("MPI failed: {}", text.data());
}

int query(int (*function)(MPI_Comm, int*), MPI_Comm comm) {
  int value = 0;
  check(function(comm, &value));
  return value;
}

MPI_Datatype mpi_type(at::ScalarType dtype) {
  switch (dtype) {
    case at::kByte:
      return MPI_UINT8_T;
    case at::kChar:
      return MPI_INT8_T;
    case at::kShort:
      return MPI_INT16_T;
    case at::kInt:
      return MPI_INT32_T;
    case at::kLong:
      return MPI_INT64_T;
    case at::kFloat:
      return MPI_FLOAT;
    default:
      return MPI_DOUBLE;
  }
}

MPI_Op mpi_op(ReduceOp op) {
  if (op == ReduceOp::Min) return MPI_MIN;
  return op == ReduceOp::Max ? MPI_MAX : MPI_SUM;
}

// Calls `function(data, count)` on pieces of a tensor, counted in items of `item_size` bytes.
template <typename Function>
void for_each_piece(const at::Tensor& tensor, int64_t item_size, Function function,
                    int64_t most = most_per_call) {
  const auto count = static_cast<int64_t>(tensor.nbytes()) / item_size;
  for (int64_t done = 0; done < count; done += most) {
    function(static_cast<std::byte*>(tensor.data_ptr()) + (done * item_size),
             static_cast<int>(std::min(most, count - done)));
  }
}

class MpiCommunicator final : public HostTransport {
 public:
  /// Takes ownership of `comm`.
  MpiCommunicator(MPI_Comm comm, Membership members)
      : HostTransport(std::move(members)), comm_(comm) {
    check(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN));
    MPI_Comm local = MPI_COMM_NULL;
    watch().guard([&] {
      check(MPI_Comm_split_type(comm_, MPI_COMM_TYPE_SHARED, rank(), MPI_INFO_NULL, &local));
      check(MPI_Bcast(&host_, 1, MPI_INT, 0, local));
    });
    spans_hosts_ = query(MPI_Comm_size, local) < size();
    MPI_Comm_free(&local);
  }

  // The standard calls MPI_Comm_free collective, but expects it to be local, as it is in Open MPI
  // and MPICH.
  ~MpiCommunicator() override {
    // MPI may still read what a failed step was sending.
    for (Send& pending : sends_) static_cast<void>(pending.buffer.unsafeReleaseTensorImpl());
    if (!is_out_of_step_ && sends_.empty() && mpi_is_running()) MPI_Comm_free(&comm_);
  }

  [[nodiscard]] std::string transport() const override { return "MPI"; }
  [[nodiscard]] bool allows_threads() const override { return mpi_allows_threads(); }

  void make_progress() override {
    int found = 0;
    if (mpi_is_running()) MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_, &found, MPI_STATUS_IGNORE);
  }

  void barrier() override {
    run({}, all_ranks, [&](MPI_Request* request) { return MPI_Ibarrier(comm_, request); });
  }

  void all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    check_reducible(tensor, op);
    const bool is_16_bit = tensor.is_floating_point() && tensor.element_size() == 2;
    if (is_16_bit || (spans_hosts() && !is_small(tensor))) return reduce_by_parts(tensor, op);
    if (is_floating_extreme(tensor, op)) return reduce_extreme(*this, tensor, op);
    MPI_Datatype type = mpi_type(tensor.scalar_type());
    if (is_small(tensor)) {
      const auto staged = tensor.clone();
      run(staged, all_ranks, [&](MPI_Request* request) {
        return MPI_Iallreduce(MPI_IN_PLACE, staged.data_ptr(), static_cast<int>(staged.numel()),
                              type, mpi_op(op), comm_, request);
      });
      tensor.copy_(staged);
    } else {
      barrier();
      for_each_piece(tensor, tensor.element_size(), [&](void* data, int count) {
        block([&] { return MPI_Allreduce(MPI_IN_PLACE, data, count, type, mpi_op(op), comm_); });
      });
    }
    if (op == ReduceOp::Mean) tensor.div_(size());
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    barrier();
    for_each_piece(tensor, 1, [&](void* data, int count) {
      block([&] { return MPI_Bcast(data, count, MPI_BYTE, root, comm_); });
    });
  }

  void all_gather(const at::Tensor& whole, const at::Tensor& part) override {
    if (part.nbytes() == 0) return;
    if (part.nbytes() > most_per_call) {
      const auto rows = whole.view({size(), -1});
      rows[rank()].copy_(part.view(-1));
      for (int root = 0; root < size(); ++root) broadcast(rows[root], root);
      return;
    }
    const auto bytes = static_cast<int>(part.nbytes());
    if (!is_small(part) && spans_hosts()) {
      const auto rows = whole.view({size(), -1});
      rows[rank()].copy_(part.view(-1));
      return exchange([&](int) { return part; }, [&](int source) { return rows[source]; });
    }
    if (!is_small(part)) {
      barrier();
      block([&] {
        return MPI_Allgather(part.data_ptr(), bytes, MPI_BYTE, whole.data_ptr(), bytes, MPI_BYTE,
                             comm_);
      });
      return;
    }
    const auto staged = at::empty({static_cast<int64_t>(whole.nbytes())}, at::kByte);
    std::memcpy(staged.data_ptr<uint8_t>() + (rank() * part.nbytes()), part.data_ptr(), bytes);
    run(staged, all_ranks, [&](MPI_Request* request) {
      return MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, staged.data_ptr(), bytes, MPI_BYTE, comm_,
                            request);
    });
    std::memcpy(whole.data_ptr(), staged.data_ptr(), whole.nbytes());
  }

  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override {
    const auto bytes = static_cast<int64_t>(sent.nbytes()) / size();
    if (bytes > most_per_call) fail("cannot exchange {} bytes with each rank at once", bytes);
    if (spans_hosts() && bytes > 0) {
      const auto from = sent.view({size(), -1});
      const auto to = received.view({size(), -1});
      to[rank()].copy_(from[rank()]);
      return exchange([&](int other) { return from[other]; }, [&](int other) { return to[other]; });
    }
    barrier();
    block([&] {
      return MPI_Alltoall(sent.data_ptr(), static_cast<int>(bytes), MPI_BYTE, received.data_ptr(),
                          static_cast<int>(bytes), MPI_BYTE, comm_);
    });
  }

  void send(const at::Tensor& tensor, int destination) override {
    for_each_piece(tensor, 1, [&](void* data, int count) {
      run(tensor, destination, [&](MPI_Request* request) {
        return MPI_Isend(data, count, MPI_BYTE, destination, 0, comm_, request);
      });
    });
  }

  void start_send(const at::Tensor& tensor, int destination) override {
    require_running();
    std::erase_if(sends_, [](Send& earlier) { return is_complete(earlier.request); });
    for_each_piece(tensor, 1, [&](void* data, int count) {
      Send& started = sends_.emplace_back(Send{tensor, destination});
      check(MPI_Isend(data, count, MPI_BYTE, destination, 0, comm_, &started.request));
    });
  }

  void finish_sends() override {
    for (; !sends_.empty(); sends_.pop_back()) {
      Send& last = sends_.back();
      run(last.buffer, last.destination, [&](MPI_Request* request) {
        *request = std::exchange(last.request, MPI_REQUEST_NULL);
        return MPI_SUCCESS;
      });
    }
  }

  void receive(const at::Tensor& tensor, int source) override {
    for_each_piece(tensor, 1, [&](void* data, int count) {
      run(tensor, source, [&](MPI_Request* request) {
        return MPI_Irecv(data, count, MPI_BYTE, source, 0, comm_, request);
      });
    });
  }

  std::shared_ptr<HostTransport> split_transport(int color) override {
    Membership members = split_membership(color);
    MPI_Comm part = MPI_COMM_NULL;
    block([&] { return MPI_Comm_split(comm_, color, rank(), &part); });
    return std::make_shared<MpiCommunicator>(part, std::move(members));
  }

 private:
  static constexpr std::optional<int> all_ranks{};

  struct Send {
    at::Tensor buffer;
    int destination = 0;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  static bool is_complete(MPI_Request& request) {
    int done = 0;
    check(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
    return done != 0;
  }

  void require_running() const {
    require_in_step();
    if (!mpi_is_running()) fail("MPI has been finalised. Finish with accel before MPI_Finalize().");
  }

  static bool is_small(const at::Tensor& tensor) {
    return tensor.nbytes() <= most_bytes_without_blocking;
  }

  // Each rank collects one part of all ranks' values, combines them and passes the result on. MPI
  // has no 16-bit floats; this way they are added in float32, and only 16-bit values travel.
  void reduce_by_parts(const at::Tensor& tensor, ReduceOp op) {
    constexpr int64_t most_per_part = int64_t{1} << 22;
    if (tensor.numel() == 0) return;
    for (const at::Tensor& piece : tensor.view(-1).split(most_per_part * size())) {
      const auto part_of = [&](int owner) {
        const Range part = even_part(piece.numel(), size(), owner);
        return piece.narrow(0, part.begin, part.size());
      };
      const at::Tensor own = part_of(rank());
      const auto rows = at::empty({size(), own.numel()}, piece.options());
      rows[rank()].copy_(own);
      exchange(part_of, [&](int source) { return rows[source]; });
      if (own.numel() > 0) combine_rows(rows, op);
      own.copy_(rows[0]);
      exchange([&](int) { return part_of(rank()); }, part_of);
    }
  }

  // Sends a tensor to every other rank, and receives one from each.
  void exchange(c10::function_ref<at::Tensor(int)> sent_to,
                c10::function_ref<at::Tensor(int)> received_from) {
    constexpr int tag = 1;  // `send` uses 0.
    // Open MPI sends up to 64 KiB over TCP at once. A larger message waits for an answer, which
    // queues behind the data that goes the other way.
    const int64_t most = spans_hosts() ? int64_t{63} << 10 : most_per_call;
    require_running();
    std::vector<MPI_Request> requests;
    std::vector<at::Tensor> buffers;
    for (int distance = 1; distance < size(); ++distance) {
      const int source = (rank() + size() - distance) % size();
      const int destination = (rank() + distance) % size();
      for_each_piece(
          buffers.emplace_back(received_from(source)), 1,
          [&](void* data, int count) {
            check(MPI_Irecv(data, count, MPI_BYTE, source, tag, comm_, &requests.emplace_back()));
          },
          most);
      for_each_piece(
          buffers.emplace_back(sent_to(destination)), 1,
          [&](void* data, int count) {
            check(MPI_Isend(data, count, MPI_BYTE, destination, tag, comm_,
                            &requests.emplace_back()));
          },
          most);
    }
    wait_or_abandon(buffers, all_ranks, [&] {
      int done = 0;
      check(MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done,
                        MPI_STATUSES_IGNORE));
      return done != 0;
    });
  }

  void block(c10::function_ref<int()> call) {
    watch().guard([&] { check(call()); });
  }

  // Starts a request on `buffer` and waits for it.
  template <typename Start>
  void run(const at::Tensor& buffer, std::optional<int> peer, Start start) {
    require_running();
    MPI_Request request = MPI_REQUEST_NULL;
    check(start(&request));
    wait_or_abandon({buffer}, peer, [&] { return is_complete(request); });
  }

  void wait_or_abandon(at::TensorList buffers, std::optional<int> peer,
                       const std::function<bool()>& is_done) {
    try {
      wait_for(is_done, peer);
    } catch (const Error&) {
      // A collective cannot be withdrawn, and may still write when the others arrive.
      for (at::Tensor buffer : buffers) static_cast<void>(buffer.unsafeReleaseTensorImpl());
      throw;
    }
  }

  MPI_Comm comm_;
  std::vector<Send> sends_;
};

}  // namespace

std::shared_ptr<HostTransport> connect_mpi(std::optional<int> handle,
                                           const std::shared_ptr<Watch>& watch) {
  MPI_Comm lent = handle ? MPI_Comm_f2c(*handle) : MPI_COMM_WORLD;
  if (lent == MPI_COMM_NULL) {
    fail("the lent communicator is MPI_COMM_NULL. Only its members may create an Accelerator.");
  }
  MPI_Comm own = MPI_COMM_NULL;
  const int rank = query(MPI_Comm_rank, lent);
  const int ranks = query(MPI_Comm_size, lent);
  watch->guard([&] {
    check(MPI_Comm_dup(lent, &own));
    if (ranks > 1) watch->attach(make_mpi_board(lent), rank, ranks, Seconds::max());
  });
  return std::make_shared<MpiCommunicator>(own, Membership::of_job(rank, ranks, watch));
}

}  // namespace accel::detail
